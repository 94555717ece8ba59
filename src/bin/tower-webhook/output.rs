//! All that the command prints. A sender's text stays text, and a closed pipe is no error.

use std::io::{ErrorKind, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use comfy_table::{Table, presets};
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::Value;

static CLOSED: AtomicBool = AtomicBool::new(false);

/// Work goes on after the reader has left, so that the exit code still tells the truth.
pub(crate) fn raw(bytes: &[u8]) {
    let mut stdout = std::io::stdout().lock();
    match stdout.write_all(bytes).and_then(|()| stdout.flush()) {
        Ok(()) => {}
        Err(error) if error.kind() == ErrorKind::BrokenPipe => {
            CLOSED.store(true, Ordering::Relaxed)
        }
        Err(error) => {
            note(&format!("error: cannot write the output: {error}"));
            std::process::exit(1);
        }
    }
}

pub(crate) fn is_closed() -> bool {
    CLOSED.load(Ordering::Relaxed)
}

pub(crate) fn line(text: &str) {
    raw(format!("{}\n", safe(text)).as_bytes());
}

/// To standard error.
pub(crate) fn note(text: &str) {
    let _ = writeln!(std::io::stderr(), "{}", safe(text));
}

/// serde_json leaves DEL and the C1 controls as they are.
pub(crate) fn object(value: &Value) {
    let text = escape(&value.to_string(), |c| format!("\\u{:04x}", u32::from(c)));
    raw(format!("{text}\n").as_bytes());
}

pub(crate) fn either(json: bool, value: Value, text: &str) {
    if json { object(&value) } else { line(text) }
}

/// With no `header`, the rows are names and values.
pub(crate) fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) {
    let mut table = Table::new();
    table.load_style(presets::NOTHING);
    if !header.is_empty() {
        table.set_header(header);
    }
    table.add_rows(rows.into_iter().map(|row| row.into_iter().map(|cell| safe(&cell))));
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    raw(format!("{}\n", table.trim_fmt()).as_bytes());
}

/// Shown only on a terminal.
pub(crate) fn progress(what: String) -> ProgressBar {
    let style = ProgressStyle::with_template("{spinner} {human_pos} {msg}");
    let bar = ProgressBar::new_spinner().with_message(what);
    bar.set_style(style.unwrap_or_else(|_| ProgressStyle::default_spinner()));
    bar.enable_steady_tick(Duration::from_millis(120));
    bar
}

pub(crate) fn time(time: SystemTime) -> String {
    format!("{:.3}", jiff::Timestamp::try_from(time).unwrap_or_default())
}

pub(crate) fn shorten(text: &str, most: usize) -> String {
    match text.char_indices().nth(most) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}

/// Whether a terminal would obey it, or let it reorder the line.
fn is_control(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn safe(text: &str) -> String {
    escape(text, |c| c.escape_default().to_string())
}

fn escape(text: &str, how: fn(char) -> String) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        if is_control(c) { escaped.push_str(&how(c)) } else { escaped.push(c) }
    }
    escaped
}
