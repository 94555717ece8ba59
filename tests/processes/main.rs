//! Tests that run the examples and the command as real processes.
#![cfg(unix)]

#[path = "../support/mod.rs"]
mod support;

mod browser;
mod cli;
mod crashes;
mod events;
mod examples;
mod incident;
#[cfg(target_os = "linux")]
mod limits;
mod listen;
mod redeliver;
mod slips;
mod workers;
