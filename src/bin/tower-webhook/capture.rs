//! Reads an HTTP request as people capture it, and writes one for `listen`.

use http::header::{CONTENT_LENGTH, HOST, TRANSFER_ENCODING};
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Method};

const METHODS: [&str; 7] = ["POST", "GET", "PUT", "PATCH", "DELETE", "HEAD", "OPTIONS"];

pub(crate) struct Capture {
    pub(crate) method: Method,
    pub(crate) target: String,
    pub(crate) headers: HeaderMap,
    pub(crate) body: Vec<u8>,
}

/// An error names a line by its number, since the line may hold a credential.
pub(crate) fn parse(file: &[u8]) -> Result<Capture, String> {
    if file.starts_with(b"\xff\xfe") || file.starts_with(b"\xfe\xff") {
        return Err(
            "it is UTF-16, so the body's bytes are lost; save it again as raw bytes".to_owned()
        );
    }
    let mut rest = file.strip_prefix("\u{feff}".as_bytes()).unwrap_or(file).trim_ascii_start();
    let first = String::from_utf8_lossy(next_line(&mut rest));
    if first.trim_end().contains('\r') {
        return Err("its lines end in CR alone; save it with LF or CRLF".to_owned());
    }
    if first.starts_with(['{', '[']) {
        return Err("it is JSON, such as a HAR file, a gateway's event or a body alone".to_owned());
    }
    // `curl https://…` has the shape of a request line, so only real methods count.
    let mut words = first.split_whitespace();
    let method = words.next().and_then(|word| word.to_uppercase().parse::<Method>().ok());
    let method = method.filter(|method| METHODS.contains(&method.as_str()));
    let target = words.next().filter(|word| word.starts_with('/') || word.contains("://"));
    let has_version_or_end =
        words.next().is_none_or(|word| word.to_uppercase().starts_with("HTTP"));
    let (Some(method), Some(target), true) = (method, target, has_version_or_end) else {
        return Err("it should start with a line such as `POST /hook HTTP/1.1`".to_owned());
    };

    let mut headers = HeaderMap::new();
    for number in 2_u64.. {
        let line = next_line(&mut rest).trim_ascii();
        if line.is_empty() {
            break;
        }
        let (name, value) = header(line).ok_or(format!(
            "line {number} is not a header; an empty line must come before the body"
        ))?;
        headers.try_append(name, value).map_err(|_| "it has too many headers")?;
    }

    Ok(Capture { method, target: target.to_owned(), body: body(rest, &headers), headers })
}

/// The request as [`parse`] reads it, with any chunks joined.
pub(crate) fn write(head: &Parts, body: &[u8]) -> Vec<u8> {
    let mut file = format!("{} {} HTTP/1.1\r\n", head.method, head.uri).into_bytes();
    for (name, value) in &head.headers {
        if name != CONTENT_LENGTH && name != TRANSFER_ENCODING {
            file.extend([name.as_str().as_bytes(), b": ", value.as_bytes(), b"\r\n"].concat());
        }
    }
    file.extend(format!("content-length: {}\r\n\r\n", body.len()).bytes());
    file.extend(body);
    file
}

/// The URL that the sender called. `public` works as it does in `WebhookLayer::public_url`.
pub(crate) fn url(target: &str, headers: &HeaderMap, public: Option<&str>) -> String {
    let host = headers.get(HOST).and_then(|host| host.to_str().ok()).unwrap_or_default();
    let query = target.find('?').map_or("", |start| &target[start..]);
    let is_origin = |url: &str| url.trim_end_matches('/').matches('/').count() <= 2;
    match public.map(str::trim) {
        Some(url) if url.contains('?') => url.to_owned(),
        Some(url)
            if is_origin(url) && target.starts_with('/') && target.len() > query.len() + 1 =>
        {
            format!("{}{target}", url.trim_end_matches('/'))
        }
        Some(url) => format!("{url}{query}"),
        None if target.starts_with('/') => format!("https://{host}{target}"),
        None => target.to_owned(),
    }
}

fn next_line<'a>(rest: &mut &'a [u8]) -> &'a [u8] {
    let length = rest.iter().position(|byte| *byte == b'\n').map_or(rest.len(), |end| end + 1);
    rest.split_off(..length).unwrap_or_default()
}

fn header(line: &[u8]) -> Option<(HeaderName, HeaderValue)> {
    let (name, value) = line.split_at(line.iter().position(|byte| *byte == b':')?);
    Some((name.trim_ascii().try_into().ok()?, value[1..].trim_ascii().try_into().ok()?))
}

/// `Content-Length` drops only the white space that an editor added. If it disagrees in any other
/// way the body was changed, and the diagnosis needs all of it.
fn body(rest: &[u8], headers: &HeaderMap) -> Vec<u8> {
    let is_chunked = headers
        .get(TRANSFER_ENCODING)
        .is_some_and(|coding| coding.as_bytes().eq_ignore_ascii_case(b"chunked"));
    // Some tools keep the header after they have joined the chunks.
    if is_chunked && let Some(joined) = join_chunks(rest) {
        return joined;
    }
    let length = headers.get(CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok());
    match length.and_then(|length| rest.split_at_checked(length)) {
        Some((body, extra)) if extra.trim_ascii().is_empty() && !body.ends_with(b"\r") => {
            body.to_vec()
        }
        _ => rest.to_vec(),
    }
}

fn join_chunks(mut rest: &[u8]) -> Option<Vec<u8>> {
    let mut body = Vec::new();
    loop {
        let size = str::from_utf8(next_line(&mut rest)).ok()?.split(';').next()?;
        match usize::from_str_radix(size.trim(), 16).ok()? {
            0 => return Some(body),
            size => body.extend_from_slice(rest.split_off(..size)?),
        }
        next_line(&mut rest);
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn damaged_captures_never_panic() {
        let samples: [&[u8]; 2] = [
            b"POST /a?b HTTP/1.1\r\nHost: h\r\nContent-Length: 2\r\n\r\n{}\r\n",
            b"POST http://h/ HTTP/2\nTransfer-Encoding: chunked\n\n2;x\n{}\nffffffffffffffff\n0\n\n",
        ];
        let cases = std::env::var("FUZZ_CASES").map_or(20_000, |cases| cases.parse().unwrap());
        let mut random = fastrand::Rng::with_seed(cases);
        let mut parsed = 0;
        for _ in 0..cases {
            let mut file = random.choice(samples).unwrap().to_vec();
            for _ in 0..random.u8(1..4) {
                let start = random.usize(..=file.len());
                let end = file.len().min(start + random.usize(..4));
                let pieces: [&[u8]; 8] = [b"", b"\n", b"\r", b":", b" ", b"9", b"\xff", b"\0"];
                file.splice(start..end, random.choice(pieces).unwrap().iter().copied());
            }
            if let Ok(capture) = super::parse(&file) {
                assert!(capture.body.len() < file.len());
                parsed += 1;
            }
        }
        assert!(parsed > cases / 10 && parsed < cases);
    }
}
