//! Compiles the snippets of the manual's page about other drivers.
#![doc = include_str!("../../docs/drivers.md")]
