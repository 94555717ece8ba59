//! Drives headless Chromium. Set `SCREENSHOTS` to a folder to keep pictures of the pages.

use std::process::Command;

use base64::Engine;
use http::Request;
use serde_json::{Value, json};

use super::eventually;
use super::process::{Process, get, http, run};
use super::servers::free_port;

pub struct Browser {
    session: String,
    _driver: Process,
}

impl Browser {
    pub async fn start() -> Self {
        let port = free_port();
        let driver = Process::spawn(Command::new("chromedriver").arg(format!("--port={port}")));
        driver.line("ChromeDriver was started").await;
        let mut args = vec![
            "--headless",
            "--disable-gpu",
            "--disable-quic",
            "--no-first-run",
            "--disable-background-networking",
        ];
        args.extend([
            "--disable-component-update",
            "--disable-sync",
            "--remote-debugging-pipe",
            "--hide-scrollbars",
            "--ignore-certificate-errors",
        ]);
        if run(Command::new("id").arg("-u"), b"").await.out.trim() == "0" {
            args.push("--no-sandbox");
        }
        let mut browser =
            Self { session: format!("http://127.0.0.1:{port}/session"), _driver: driver };
        let started = browser.call("", json!({ "capabilities": { "alwaysMatch": { "goog:chromeOptions": { "args": args } } } })).await;
        browser.session += &format!("/{}", started["sessionId"].as_str().unwrap());
        browser
    }

    pub async fn call(&self, path: &str, body: Value) -> Value {
        let request =
            Request::post(format!("{}{path}", self.session)).body(body.to_string().into()).unwrap();
        let reply = http(request).await.unwrap();
        assert_eq!(reply.status, 200, "{path}: {}", reply.body);
        serde_json::from_str::<Value>(&reply.body).unwrap()["value"].take()
    }

    pub async fn open(&self, url: &str) {
        self.call("/url", json!({ "url": url })).await;
    }

    pub async fn on(&self, selector: &str, action: &str, body: Value) {
        let found =
            self.call("/element", json!({ "using": "css selector", "value": selector })).await;
        let id = found.as_object().unwrap().values().next().unwrap().as_str().unwrap();
        self.call(&format!("/element/{id}/{action}"), body).await;
    }

    pub async fn click(&self, selector: &str) {
        self.on(selector, "click", json!({})).await;
    }

    /// Two clicks on one spot, as a mouse makes them, whatever is there by the time of the second.
    pub async fn double_click(&self, selector: &str, gap_ms: u64) {
        let box_of =
            format!("document.querySelector({selector:?}).getBoundingClientRect().toJSON()");
        let found = self.eval(&box_of).await;
        let [x, y] = ["x", "y"].map(|axis| found[axis].as_f64().unwrap() as i64 + 10);
        let [down, up] =
            ["pointerDown", "pointerUp"].map(|kind| json!({ "type": kind, "button": 0 }));
        let (to, pause) = (
            json!({ "type": "pointerMove", "x": x, "y": y }),
            json!({ "type": "pause", "duration": gap_ms }),
        );
        let mouse =
            json!({ "type": "pointer", "id": "mouse", "actions": [to, down, up, pause, down, up] });
        self.call("/actions", json!({ "actions": [mouse] })).await;
    }

    pub async fn type_into(&self, selector: &str, text: &str) {
        self.on(selector, "value", json!({ "text": text })).await;
    }

    pub async fn back(&self) {
        self.call("/back", json!({})).await;
    }

    pub async fn has(&self, expression: &str, expected: impl Into<Value>) {
        let expected = expected.into();
        let what = format!("{expression} to be {expected}");
        eventually(&what, async || (self.eval(expression).await == expected).then_some(())).await;
    }

    pub async fn cookie(&self) -> Value {
        let reply = get(&format!("{}/cookie", self.session)).await.unwrap();
        serde_json::from_str::<Value>(&reply.body).unwrap()["value"][0].clone()
    }

    pub async fn quit(self) {
        http(Request::delete(&self.session).body("".into()).unwrap()).await;
    }

    pub async fn eval(&self, expression: &str) -> Value {
        self.call("/execute/sync", json!({ "script": format!("return {expression}"), "args": [] }))
            .await
    }

    pub async fn sees(&self, text: &str) {
        eventually(text, async || {
            self.eval("document.body?.innerText").await.as_str()?.contains(text).then_some(())
        })
        .await;
        assert_eq!(
            self.eval("document.querySelectorAll('img, main script, #injected').length").await,
            0
        );
    }

    /// Checks the page at three widths, and in light and dark.
    pub async fn looks(&self, name: &str) {
        let devtools = async |cmd: &str, params: Value| {
            self.call("/goog/cdp/execute", json!({ "cmd": cmd, "params": params })).await
        };
        for (look, scheme, width, background) in [
            ("phone", "light", 390, "rgb(245, 246, 248)"),
            ("tablet", "light", 900, "rgb(245, 246, 248)"),
            ("dark", "dark", 1280, "rgb(15, 18, 24)"),
            ("light", "light", 1280, "rgb(245, 246, 248)"),
        ] {
            devtools(
                "Emulation.setEmulatedMedia",
                json!({ "features": [{ "name": "prefers-color-scheme", "value": scheme }] }),
            )
            .await;
            devtools(
                "Emulation.setDeviceMetricsOverride",
                json!({ "width": width, "height": 860, "deviceScaleFactor": 1, "mobile": false }),
            )
            .await;
            assert_eq!(
                self.eval("getComputedStyle(document.body).backgroundColor").await,
                background
            );
            assert_eq!(
                self.eval("document.documentElement.scrollWidth").await,
                width,
                "{name} scrolls sideways"
            );
            let clipped = "[...document.querySelectorAll('main :is(td, dd, a, button, strong, .card)')]
                .filter(e => e.scrollWidth > e.clientWidth + 1 && e.clientWidth
                    || e.getBoundingClientRect().right > innerWidth).map(e => e.outerHTML.slice(0, 99))";
            assert_eq!(self.eval(clipped).await, json!([]), "{name} is clipped at {width} px");
            if let Ok(folder) = std::env::var("SCREENSHOTS") {
                let picture = devtools("Page.captureScreenshot", json!({})).await;
                let bytes = base64::prelude::BASE64_STANDARD
                    .decode(picture["data"].as_str().unwrap())
                    .unwrap();
                std::fs::write(format!("{folder}/{name}-{look}.png"), bytes).unwrap();
            }
        }
    }
}
