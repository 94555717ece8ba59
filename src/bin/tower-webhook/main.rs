//! The `tower-webhook` command.

mod args;
mod capture;
mod change;
mod events;
mod github;
mod import;
mod list;
mod listen;
mod output;
mod prune;
mod redeliver;
mod retention;
mod send;
mod settings;
mod show;
#[path = "../../times.rs"]
mod times;
mod verify;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use tower_webhook::Secrets;
use tower_webhook::store::StoreError;

use crate::args::{Cli, Command, Redeliver};

/// Whether the answer is yes.
type Answer = Result<bool, Error>;

enum Error {
    /// The call was right, and it did not work: exit 1.
    Failed(String),
    /// The call, or a setting that it names, is wrong: exit 2.
    WrongCall(String),
}

impl Error {
    fn failed(reason: impl ToString) -> Self {
        Self::Failed(reason.to_string())
    }

    fn wrong_call(reason: impl ToString) -> Self {
        Self::WrongCall(reason.to_string())
    }
}

impl From<StoreError> for Error {
    fn from(error: StoreError) -> Self {
        Self::failed(error)
    }
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    let (code, reason) = match run(cli.command, cli.json) {
        Ok(yes) => return ExitCode::from(u8::from(!yes)),
        Err(Error::Failed(reason)) => (1, reason),
        Err(Error::WrongCall(reason)) => (2, reason),
    };
    output::note(&format!("error: {reason}"));
    ExitCode::from(code)
}

fn run(command: Command, json: bool) -> Answer {
    match command {
        Command::Secret => {
            let secret = Secrets::generate().map_err(Error::failed)?;
            output::either(json, serde_json::json!({ "secret": secret }), &secret);
            Ok(true)
        }
        Command::Send(args) => send::run(&args, json),
        Command::Verify(args) => verify::run(&args, json),
        Command::Listen(args) => listen::run(args, json),
        Command::Events(args) => events::run(args, json),
        Command::Redeliver(Redeliver::Github(args)) => redeliver::run(&args, json),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "tower-webhook", &mut script);
            output::raw(&script);
            Ok(true)
        }
    }
}
