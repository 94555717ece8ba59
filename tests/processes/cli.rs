//! `secret`, `send` and `verify`.

use std::process::{Command, Stdio};

use serde_json::json;
use tower_webhook::inbox::InboxQuery;
use tower_webhook::testing::Signer;
use tower_webhook::{Provider, Secrets};

use crate::support::process::*;
use crate::support::servers::{SqliteFile, free_port};
use crate::support::*;

const AT: u64 = 1_800_000_000;

/// Without `Content-Length`, and with LF in the head.
fn capture(request: &Signed) -> Vec<u8> {
    let lines = request
        .headers()
        .iter()
        .map(|(name, value)| format!("{name}: {}\n", value.to_str().unwrap()));
    [
        format!("POST {} HTTP/1.1\n{}\n", request.uri(), lines.collect::<String>()).as_bytes(),
        &body_of(request),
    ]
    .concat()
}

async fn verify(provider: &str, file: &[u8], more: &[&str]) -> Ran {
    let args = ["verify", "--json", "--provider", provider, "--at", "2027-01-15T08:00:00Z", "-"];
    run(command(&args).args(more), file).await
}

fn signer_of(provider: Provider) -> Signer {
    Signer::new(&Secrets::new(provider, [SECRET]).unwrap()).at(unix(AT))
}

#[tokio::test]
async fn verify_reads_requests_as_people_capture_them() {
    let request =
        signer_of(Provider::standard()).id("msg_1").sign("/hook", "{\n\"type\":\"a\"}").unwrap();
    let (plain, full) =
        (String::from_utf8(capture(&request)).unwrap(), String::from_utf8(wire(&request)).unwrap());
    let head = plain.split_once("\n\n").unwrap().0;
    for file in [
        plain.clone(),
        full.clone(),
        format!("{full}\n"),
        format!("{full}  \n \n"),
        format!("\u{feff}\r\n{full}\r\n"),
        plain.replace("HTTP/1.1", "HTTP/2").replace("webhook-id: ", "Webhook-ID:"),
        format!(
            "{head}\nTransfer-Encoding: chunked\n\n2\r\n{{\n\r\nB\r\n\"type\":\"a\"}}\r\n0\r\n\r\n"
        ),
    ] {
        let ran = verify("Standard", file.as_bytes(), &[]).await;
        assert_eq!(
            ran.objects(),
            [json!({ "valid": true, "id": "msg_1", "event_type": "a", "secret": 1 })],
            "{file}"
        );
        assert_eq!(ran.code, 0);
    }
    let ran = run(
        &mut command(&["verify", "--provider", "standard", "--at", "1800000000", "-"]),
        plain.as_bytes(),
    )
    .await;
    assert_eq!(ran.out, "valid: true\nid: msg_1\nevent_type: a\nsecret: 1\n");
}

#[tokio::test]
async fn verify_names_each_cause() {
    let standard = signer_of(Provider::standard());
    let changed =
        |signed: &str, sent: &'static str| standard.sign("/", signed).unwrap().map(|_| sent.into());
    let mut no_id = changed("{}", "{}");
    no_id.headers_mut().remove("webhook-id");
    let text_key = signer_of(Provider::polar()).sign("/", "{}").unwrap();
    let decoded_key = Signer::new(
        &Secrets::exact(Provider::stripe(), ["test-secret-of-tower-webhook!"]).unwrap(),
    )
    .at(unix(AT));
    let moved = |provider: Provider, signed: &str| {
        let mut request = signer_of(provider).sign(signed, "a=1").unwrap();
        *request.uri_mut() = "/sms".parse().unwrap();
        with_header(with_header(request, "host", "inner:8080"), "x-forwarded-host", "example.com")
    };
    let (compact, pretty) = (
        r#"{"b":[1.50,{}],"a":"x, \"y\": z"}"#,
        "{\n  \"b\": [\n    1.50,\n    {}\n  ],\n  \"a\": \"x, \\\"y\\\": z\"\n}",
    );

    let stranger = |provider| Signer::generate(provider).unwrap().sign("/", "{}").unwrap();
    let stripe = signer_of(Provider::stripe()).sign("/", "{}").unwrap();
    let mut query_added = moved(Provider::twilio(), "https://example.com/sms");
    *query_added.uri_mut() = "/sms?via=proxy".parse().unwrap();

    for (provider, request, cause) in [
        ("standard", no_id, "missing-header"),
        ("standard", stranger(Provider::stripe()), "wrong-provider"),
        ("github", with_header(stripe, "x-hub-signature-256", "sha256=00"), "wrong-provider"),
        ("zoom", signer_of(Provider::github()).sign("/", "{}").unwrap(), "wrong-provider"),
        ("standard", standard.clone().at(unix(AT - 3600)).sign("/", "{}").unwrap(), "clock-skew"),
        ("standard", changed("{}", "{}\n"), "trailing-newline"),
        ("standard", changed("{}\r\n", "{}"), "trailing-newline"),
        ("standard", changed("{\n}\n", "{\r\n}\r\n"), "line-endings"),
        ("standard", changed("{\r\n}", "{\n}"), "line-endings"),
        ("standard", changed(compact, pretty), "reformatted-json"),
        ("standard", changed(pretty, compact), "reformatted-json"),
        ("standard", changed(r#"{"a": 1, "b": 2}"#, r#"{"a":1,"b":2}"#), "reformatted-json"),
        ("standard", text_key, "secret-encoding"),
        ("stripe", decoded_key.sign("/", "{}").unwrap(), "secret-encoding"),
        ("twilio", moved(Provider::twilio(), "https://example.com/sms"), "url-mismatch"),
        ("square", moved(Provider::square(), "http://inner:8080/sms/"), "url-mismatch"),
        ("twilio", query_added, "url-mismatch"),
        ("square", stranger(Provider::square()), "no-match"),
        ("standard", changed("[1]", "[2]"), "no-match"),
        (
            "standard",
            Signer::generate(Provider::standard()).unwrap().at(unix(1)).sign("/", "{}").unwrap(),
            "no-match",
        ),
    ] {
        for file in [capture(&request), wire(&request)] {
            let ran = verify(provider, &file, &[]).await;
            let found = &ran.objects()[0];
            assert_eq!(
                (ran.code, &found["valid"], &found["cause"]),
                (1, &json!(false), &json!(cause)),
                "{found}"
            );
            assert_eq!(ran.out.contains("in the past"), cause == "clock-skew");
            assert_eq!(ran.out.contains("with no query"), request.uri().query().is_some());
            assert!(
                found["advice"].as_str().unwrap().ends_with('.') && !ran.out.contains(&SECRET[6..])
            );
        }
    }
    let request = moved(Provider::twilio(), "https://elsewhere.example/x");
    assert_eq!(
        verify("twilio", &capture(&request), &["--url", "https://elsewhere.example/x"]).await.code,
        0
    );
}

#[tokio::test]
async fn a_wrong_call_exits_2_and_says_why() {
    for (args, input, said) in [
        (&["verify", "--provider", "stipe", "-"][..], "", "the presets are"),
        (&["verify", "--provider", "stripe", "-"], r#"{"log": {}}"#, "it is JSON"),
        (&["verify", "--provider", "stripe", "-"], "curl https://h/ -d '{}'", "listen --save"),
        (&["verify", "--provider", "stripe", "-"], "POST https://h/ a=b", "not a raw HTTP request"),
        (&["verify", "--provider", "stripe", "-"], "POST / HTTP/1.1\nHost: x\n{}", "line 3"),
        (&["verify", "--provider", "stripe", "-"], "POST / HTTP/1.1\rHost: x\r\r{}", "CR alone"),
        (&["verify", "--provider", "stripe", "nowhere.txt"], "", "cannot read nowhere.txt"),
        (
            &["verify", "--provider", "stripe", "--secrets-env", "OTHER", "-"],
            "",
            "OTHER is not set",
        ),
        (&["verify", "--provider", "stripe", "--secrets-env", SECRET, "-"], "", "not its value"),
        (
            &["verify", "--provider", "adyen", "--secrets-env", "44782DEF547AAA06", "-"],
            "",
            "not its value",
        ),
        (&["verify", "--provider", "stripe", "--secrets-file", SECRET, "-"], "", "cannot read"),
        (
            &["send", "--provider", "github", "--age", "1h", "--curl", "http://h/"],
            "{}",
            "signs no time",
        ),
        (
            &["send", "--provider", "gitlab", "--secrets-env", "PLAIN", "--curl", "http://h/"],
            "{}",
            "the secret itself",
        ),
        (&["send", "--provider", "stripe", "localhost/hook"], "", "http://"),
        (&["events", "list"], "", "DATABASE_URL is not set"),
        (&["events", "list", "--since", "5"], "", "such as 2h"),
        (&["redeliver", "github", "--repo", "a/b"], "", "--hook"),
    ] {
        let ran = run(command(args).env("PLAIN", "token"), input.as_bytes()).await;
        assert!(
            ran.code == 2 && ran.err.contains(said) && !ran.err.contains(SECRET),
            "{args:?}: {}",
            ran.err
        );
    }
}

#[tokio::test]
async fn send_makes_deliveries_and_the_failure_cases() {
    let secret = run(&mut command(&["secret"]), b"").await.out;
    assert_ne!(secret, run(&mut command(&["secret"]), b"").await.out);
    let file = SqliteFile::new();
    let secrets_file = file.folder.path().join("secrets");
    std::fs::write(&secrets_file, format!("\u{feff}{}\r\n\r\n{OTHER_SECRET}\r\n", secret.trim()))
        .unwrap();
    let demo = Process::spawn(demo(&file.url).env("WEBHOOK_SECRETS", &secret));
    let url = demo.url().await;

    let body = "{\"it's\":\"100% \\\\ ñ\"}\n";
    let send = async |url: &str, flags: &[&str]| {
        let mut command = command(&["send", "--provider", "standard", url, "--secrets-file"]);
        run(command.arg(&secrets_file).args(flags), body.as_bytes()).await
    };
    let twice = send(&url, &["--id", "1", "--twice"]).await;
    assert_eq!((twice.code, twice.out), (0, format!("200 OK {FIRST_TIME}\n200 OK {DUPLICATE}\n")));
    for flags in [&["--tamper", "--json"][..], &["--age", "10m", "--json"]] {
        let ran = send(&url, flags).await;
        assert_eq!((ran.code, &ran.objects()[0]["status"]), (1, &json!(400)));
    }
    assert_eq!(send(&format!("http://127.0.0.1:{}/", free_port()), &[]).await.code, 1);

    let curl = send(&url, &["--id", "it's", "--curl"]).await.out;
    assert_eq!(run(Command::new("sh").args(["-c", &curl]), b"").await.out, FIRST_TIME);
    let store = file.connect().await;
    let stored = store.detail(find(&store, "it's").await.unwrap().number).await.unwrap().unwrap();
    assert_eq!(stored.event.body, body);
}

#[tokio::test]
async fn a_closed_pipe_changes_neither_the_exit_code_nor_the_calm() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("request");
    std::fs::write(&path, "POST / HTTP/1.1\n\n").unwrap();
    for (args, code) in [
        (&["completions", "zsh"][..], 0),
        (&["verify", "--provider", "github", path.to_str().unwrap()], 1),
    ] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = command(args).stdout(writer).stderr(Stdio::piped()).output().unwrap();
        assert_eq!((output.status.code(), output.stderr), (Some(code), vec![]));
    }
    assert!(run(&mut command(&["completions", "bash"]), b"").await.out.contains("--provider"));
    assert!(run(&mut command(&["--help"]), b"").await.out.contains("Examples:"));
}

#[tokio::test]
async fn verify_takes_settings_and_files_in_place_of_fetches() {
    let vectors = include_str!("../data/vectors.jsonl").lines().map(serde_json::from_str);
    let vector: serde_json::Value = vectors
        .map(Result::unwrap)
        .find(|v: &serde_json::Value| v["provider"] == "paypal")
        .unwrap();
    let (url, certificate) = vector["fetched"].as_object().unwrap().iter().next().unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, certificate.as_str().unwrap()).unwrap();
    let mut request = http::Request::post("/hook");
    for (name, value) in vector["headers"].as_object().unwrap() {
        request = request.header(name, value.as_str().unwrap());
    }
    let body = base64::Engine::decode(
        &base64::prelude::BASE64_STANDARD,
        vector["body_base64"].as_str().unwrap(),
    );
    let request = wire(&request.body(body.unwrap().into()).unwrap());

    let (at, id) = (vector["now"].to_string(), vector["settings"]["webhook_id"].as_str().unwrap());
    let (ours, path) = (format!("webhook_id={id}"), file.path().to_str().unwrap());
    for (args, code, said) in [
        (&["--set", &ours, "--fetched", url, path][..], 0, "PAYMENT.CAPTURE.COMPLETED"),
        (&["--set", "webhook_id=other", "--fetched", url, path], 1, "no-match"),
        (&["--set", &ours, "--offline"], 1, "unknown-key"),
        (&["--offline"], 2, "`webhook_id` is required; see --set"),
    ] {
        let ran = run(
            command(&["verify", "--provider", "paypal", "--at", &at, "-"]).args(args),
            &request,
        )
        .await;
        assert!(
            ran.code == code && format!("{}{}", ran.out, ran.err).contains(said),
            "{}{}",
            ran.out,
            ran.err
        );
    }
}

#[tokio::test]
async fn send_signs_with_made_up_keys_and_prints_no_secret() {
    let signer =
        tower_webhook::testing::Signer::generate(tower_webhook::Provider::paypal("1").unwrap());
    let (app, seen) =
        recording(tower_webhook::WebhookLayer::new(signer.unwrap().secrets().clone()));
    let url = format!("http://{}/hook", serve(app).await);
    let mut send =
        command(&["send", "--provider", "paypal", "--set", "webhook_id=1", "--id", "WH-1", &url]);
    assert_eq!((run(&mut send, b"{}").await.code, seen.all()[0].id()), (0, "WH-1"));

    for provider in ["postmark", "telegram", "msgraph"] {
        let mut send = command(&["send", "--curl", "--provider", provider, &url]);
        let ran = run(send.env("WEBHOOK_SECRETS", "user:password"), br#"{"value":[{}]}"#).await;
        assert!(ran.out.is_empty() && ran.err.contains("carries the secret"), "{}", ran.err);
    }
}
