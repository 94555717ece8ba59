//! `tower-webhook listen`.

use serde_json::Value;

use crate::support::process::*;
use crate::support::*;

#[tokio::test]
async fn it_explains_each_request_and_saves_it_for_verify() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("0001.http"), "an earlier run's").unwrap();
    let mut listen = command(&["listen", "--provider", "standard", "--port", "0", "--json"]);
    let listener = Process::spawn(listen.arg("--save").arg(folder.path()));
    let url = listener.line(r#"{"listening":""#).await.replace("\"}", "/hook?a=b");
    assert!(url.starts_with("http://127.0.0.1:"));

    let body = "{\"type\":\"paid\",\"note\":\"\u{9b}2J\"}\r\n";
    let genuine = signer().id("evt_1").sign(&url, body).unwrap();
    let trimmed = genuine.clone().map(|_| body.trim().into());
    assert_eq!(http(genuine).await.unwrap().answer(), (200, FIRST_TIME));
    assert_eq!(http(trimmed).await.unwrap().status, 400);
    assert_eq!(get(&url).await.unwrap().status, 405);

    listener.lines.reaches(4).await;
    let lines = listener.lines.all();
    assert!(!lines.concat().contains('\u{9b}'));
    let reports: Vec<Value> = lines[1..].iter().map(|line| line.parse().unwrap()).collect();
    let event = &reports[0]["events"][0];
    assert_eq!([&event["id"], &event["event_type"], &event["body"]], ["evt_1", "paid", body]);
    assert_eq!([&reports[1]["cause"], &reports[2]["cause"]], ["trailing-newline", "method"]);

    for (report, said) in reports.iter().zip(["valid: true", "cause: trailing-newline"]) {
        let [file, at] = ["saved", "at"].map(|name| report[name].as_str().unwrap());
        let ran =
            run(&mut command(&["verify", "--provider", "standard", "--at", at, file]), b"").await;
        assert!(ran.out.contains(said), "{}{}", ran.out, ran.err);
    }
    assert_eq!(std::fs::read(folder.path().join("0001.http")).unwrap(), b"an earlier run's");
}
