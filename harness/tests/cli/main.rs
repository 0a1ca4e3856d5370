//! Runs the real binary, on seeded tiny models. One test binary keeps link time down.

mod against;
mod api;
mod bench;
mod bisect;
mod captures;
mod coverage;
mod faults;
mod goldens;
mod help;
mod host;
mod known;
mod layers;
mod nightly;
mod not_bugs;
mod numerics;
mod output;
mod prompts;
mod references;
mod reported;
mod reports;
mod run;
mod scan;
mod secrets;
mod shrink;
mod sweep;
mod text_server;
