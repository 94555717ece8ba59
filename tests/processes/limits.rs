//! The demo at the end of its memory budget and of its disk.

use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::JoinSet;

use crate::support::process::*;
use crate::support::servers::SqliteFile;
use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs 3,100 open files"]
async fn stalled_forgeries_shut_nobody_out() {
    let file = SqliteFile::new();
    let demo = Process::spawn(&mut demo(&file.url));
    let url = demo.url().await;
    let forged = wire(&with_header(delivery("x", vec![b' '; 256 * 1024]), "webhook-id", "y"));
    let forged: Arc<[u8]> =
        [b"POST /webhooks/payments", &forged[b"POST /hook".len()..forged.len() - 1]]
            .concat()
            .into();

    let mut uploads = JoinSet::new();
    for n in 0..3000 {
        let mut socket =
            tokio::net::TcpStream::connect(url.split('/').nth(2).unwrap()).await.unwrap();
        socket.write_all(&forged).await.ok();
        uploads.spawn(async move {
            let mut status = [0; 12];
            tokio::time::timeout(Duration::from_secs(35), socket.read_exact(&mut status))
                .await
                .unwrap()
                .unwrap();
            status
        });
        if n % 30 == 0 {
            let event = serde_json::json!("x".repeat(n * 80));
            assert_eq!(post(&url, &n.to_string(), &event).await.unwrap().status, 200);
        }
    }
    for status in uploads.join_all().await {
        assert!(matches!(&status, b"HTTP/1.1 503" | b"HTTP/1.1 408"));
    }

    let status = std::fs::read_to_string(format!("/proc/{}/status", demo.id())).unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    let peak_mib = peak.trim().trim_end_matches(" kB").parse::<u64>().unwrap() / 1024;
    // 750 MiB were sent. The budget is 128 MiB, and hyper keeps a read buffer for each connection.
    println!("peak: {peak_mib} MiB");
    assert!(peak_mib < 500, "{peak_mib} MiB");
}

#[tokio::test]
#[ignore = "needs a mount namespace"]
async fn a_disk_that_fills_up_gives_503_loses_nothing_and_recovers() {
    // A file system that only the demo sees, with 1 MiB free.
    const MOUNT: &str = r#"mount -t tmpfs -o size=16m disk "$1" && head -c 15M /dev/zero >"$1/ballast" && exec "$2""#;
    let file = SqliteFile::new();
    let plain = demo(&file.url);
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--mount", "sh", "-c", MOUNT, "sh"]);
    command.arg(file.folder.path()).arg(plain.get_program());
    command.envs(plain.get_envs().filter_map(|(name, value)| Some((name, value?))));
    let demo = Process::spawn(&mut command);
    let url = demo.url().await;

    let mut answers = Vec::new();
    while !answers.ends_with(&[503; 3]) {
        answers
            .push(post(&url, &answers.len().to_string(), &payment("o", 1)).await.unwrap().status);
        assert!(answers.len() < 1000, "the disk does not fill");
    }
    assert!(answers[0] == 200 && answers.iter().all(|status| [200, 503].contains(status)));

    let disk = format!("/proc/{}/root{}", demo.id(), file.folder.path().display());
    std::fs::remove_file(format!("{disk}/ballast")).unwrap();
    // As a provider does, send again only what was not acknowledged.
    for (id, _) in answers.iter().enumerate().filter(|(_, status)| **status != 200) {
        assert_eq!(post(&url, &id.to_string(), &payment("o", 1)).await.unwrap().status, 200);
    }
    within(Duration::from_secs(60), "every payment, once", async || {
        order(&url, "o").await.filter(|order| order["captured"] == answers.len())
    })
    .await;
}
