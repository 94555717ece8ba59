//! Tests through the public API, in one binary because linking is slow.

#[path = "../support/mod.rs"]
mod support;

mod batches;
mod blocking;
mod bodies;
mod builder;
mod clocks;
mod commits;
mod configuration;
mod conformance;
mod dashboard;
mod dedup;
mod failover;
mod fetching;
mod format;
mod fuzz;
mod groups;
mod handlers;
mod handover;
mod handshakes;
mod headers;
mod identity;
mod inbox;
mod incident;
mod lanes;
mod layer;
mod manual;
mod model;
mod operating;
mod postgres;
mod postgres_handlers;
mod presets;
mod redis;
mod secrets;
mod sns;
mod sqlite;
mod tenants;
mod timing;
mod tokens;
mod transactions;
mod urls;
mod vectors;
mod verifiers;
mod workers;
