//! From secrets as people paste them to keys.

use super::{Key, SecretProblem};
use crate::provider::{Encoding, Provider, Scheme};

const QUOTES: [char; 7] = ['"', '\'', '`', '“', '”', '‘', '’'];

/// Generated keys have at least 24 bytes.
const SHORTEST_KEY: usize = 16;

type Parsed = Result<String, SecretProblem>;

fn is_padding(c: char) -> bool {
    c.is_whitespace() || c == '\u{feff}' || c == '\u{200b}'
}

/// The secrets in a file that has one on each line.
pub(super) fn split_file(provider: &Provider, text: &str) -> Vec<Parsed> {
    if provider.0.secret.generated {
        return split(provider, text);
    }
    let lines = text.split(['\n', '\r']).map(|line| line.trim_matches(is_padding));
    let is_secret = |line: &&str| !matches!(*line, "" | "#") && !line.starts_with("# ");
    // `#old` may be a secret, or one that was commented out.
    let secrets = |line: &str| match line.starts_with('#') {
        true => vec![Err(SecretProblem::Comment)],
        false => split(provider, line),
    };
    lines.filter(is_secret).flat_map(secrets).collect()
}

/// The secrets in one pasted text, without what pasting adds.
pub(super) fn split(provider: &Provider, text: &str) -> Vec<Parsed> {
    let text = text.trim_matches(is_padding);
    let unquoted = text.trim_matches(QUOTES);
    let has_own_prefix =
        |scheme: &Scheme| scheme.chosen_by_prefix && unquoted.starts_with(scheme.key_prefix);
    let rules = &provider.0.secret;
    if !rules.generated && !provider.0.schemes.iter().any(has_own_prefix) {
        return vec![chosen(text)];
    }

    let is_plain = rules.is_plain || provider.0.schemes.iter().all(|s| s.key_encoding.is_some());
    let lines = text.split(['\n', '\r']).map(|line| without_comment(line, is_plain));
    // A PEM is one secret on several lines.
    let list = lines.collect::<Vec<_>>().join(if text.contains("-----BEGIN") { "\n" } else { "," });
    let items: Vec<&str> = (list.split(','))
        .map(|item| item.trim_matches(|c: char| is_padding(c) || QUOTES.contains(&c)))
        // Supabase shows its secrets as `v1,whsec_…`.
        .filter(|item| !item.is_empty() && *item != "v1")
        .collect();
    let secret = |item: &&str| {
        refuse_mistakes(item)?;
        if is_plain && item.contains(['|', ';', '[', ']', '{', '}']) {
            return Err(SecretProblem::Separator);
        }
        let secret = generated(item)?;
        // A heading such as `live` must not become a key beside the real ones.
        let is_heading = rules.is_plain && items.len() > 1 && secret.len() < SHORTEST_KEY;
        if is_heading { Err(SecretProblem::TooShort) } else { Ok(secret) }
    };
    match items[..] {
        [] if text.starts_with('#') => vec![Err(SecretProblem::Comment)],
        [] => vec![Err(SecretProblem::Empty)],
        _ => items.iter().map(secret).collect(),
    }
}

fn without_comment(line: &str, is_plain: bool) -> &str {
    let starts_comment = |(at, _): &(usize, &str)| {
        let (before, after) = (&line[..*at], &line[at + 1..]);
        before.chars().next_back().is_none_or(is_padding) && (is_plain || after.starts_with(' '))
    };
    line.match_indices('#').find(starts_comment).map_or(line, |(at, _)| &line[..at])
}

/// The user chose it, so any character may belong to it. What is in doubt is refused, not repaired.
fn chosen(text: &str) -> Parsed {
    refuse_mistakes(text)?;
    if text.starts_with(QUOTES) && text.ends_with(QUOTES) {
        Err(SecretProblem::Quoted)
    } else if text.contains(['\n', '\r']) {
        Err(SecretProblem::LineBreak)
    } else if text == "#" || text.starts_with("# ") || text.replace('\t', " ").contains(" # ") {
        Err(SecretProblem::Comment)
    } else {
        Ok(text.to_owned())
    }
}

fn refuse_mistakes(text: &str) -> Result<(), SecretProblem> {
    let is_template = [("${", "}"), ("$(", ")"), ("{{", "}}"), ("<", ">")]
        .iter()
        .any(|(open, close)| text.starts_with(open) && text.ends_with(close));
    let is_assignment = text.split_once('=').is_some_and(|(name, value)| {
        let name = name.trim_start_matches("export ").trim_end();
        let is_name =
            name.bytes().all(|b| b.is_ascii_uppercase() || b.is_ascii_digit() || b == b'_');
        let is_likely = name.contains('_') || ["SECRET", "SECRETS", "KEY", "TOKEN"].contains(&name);
        !value.trim_matches('=').is_empty() && ((is_name && is_likely) || value.contains("whsec_"))
    });
    match (is_template, is_assignment && !text.starts_with("whsec_")) {
        (true, _) => Err(SecretProblem::Placeholder),
        (_, true) => Err(SecretProblem::Assignment),
        _ => Ok(()),
    }
}

fn generated(text: &str) -> Parsed {
    if let Some(pem) = text.strip_prefix("-----BEGIN PUBLIC KEY-----") {
        let base64 = pem.trim_end_matches("-----END PUBLIC KEY-----").replace("\\n", "");
        return Ok(base64.split_whitespace().collect());
    }
    match text.strip_prefix("whsec_") {
        _ if text.contains(char::is_whitespace) => Err(SecretProblem::InnerSpace),
        Some("") => Err(SecretProblem::Empty),
        Some(rest) if rest.contains("whsec_") => Err(SecretProblem::Separator),
        Some(rest)
            if !rest.contains(char::is_alphanumeric)
                && rest.contains(['?', '*', '.', '…', '•']) =>
        {
            Err(SecretProblem::Placeholder)
        }
        _ => Ok(text.to_owned()),
    }
}

pub(super) fn refuse_api_key(provider: &Provider, secret: &str) -> Result<(), SecretProblem> {
    let rules = &provider.0.secret;
    if rules.api_key_prefixes.iter().any(|prefix| secret.starts_with(prefix)) {
        return Err(SecretProblem::ApiKey { location: rules.location });
    }
    Ok(())
}

/// The keys that one secret yields, each with the index of its scheme.
///
/// The secret picks the schemes, so a request cannot ask for a weaker one.
pub(super) fn keys(
    provider: &Provider,
    secret: &[u8],
    is_exact: bool,
) -> Result<Vec<(usize, Key)>, SecretProblem> {
    if provider.0.verifier.is_some() {
        return match (provider.needs_secret(), secret.is_empty()) {
            (false, _) => Err(SecretProblem::NotNeeded),
            (true, true) => Err(SecretProblem::Empty),
            (true, false) => Ok(Vec::new()),
        };
    }
    let is_whsec = secret.starts_with(b"whsec_");
    let schemes = &provider.0.schemes;
    let claims = |scheme: &Scheme| {
        scheme.chosen_by_prefix && secret.starts_with(scheme.key_prefix.as_bytes())
    };
    let claimed = schemes.iter().any(claims);

    let mut keys = Vec::new();
    let mut problem = SecretProblem::Empty;
    for (index, scheme) in schemes.iter().enumerate() {
        if if claimed { claims(scheme) } else { !scheme.chosen_by_prefix } {
            let is_generated =
                scheme.key_prefix == "whsec_" || (is_whsec && provider.0.secret.generated);
            match key(scheme, secret, if is_generated && !is_exact { SHORTEST_KEY } else { 0 }) {
                Ok(key) => keys.push((index, key)),
                Err(SecretProblem::TooShort) if is_whsec => return Err(SecretProblem::TooShort),
                Err(found) => problem = found,
            }
        }
    }
    if keys.is_empty() { Err(problem) } else { Ok(keys) }
}

fn key(scheme: &Scheme, secret: &[u8], shortest: usize) -> Result<Key, SecretProblem> {
    let decode = |encoding: Encoding| {
        let encoded = secret.strip_prefix(scheme.key_prefix.as_bytes()).unwrap_or(secret);
        let decoded = str::from_utf8(encoded).ok().and_then(|text| encoding.decode_to_vec(text));
        decoded.ok_or(match encoding {
            Encoding::Hex => SecretProblem::NotHex,
            Encoding::Base64 | Encoding::Base64Url => SecretProblem::NotBase64,
        })
    };
    let decoded = scheme.key_encoding.map(decode).transpose()?;
    match decoded.as_deref().unwrap_or(secret) {
        bytes if (1..shortest).contains(&bytes.len()) => Err(SecretProblem::TooShort),
        bytes => Key::new(scheme.algorithm, bytes),
    }
}
