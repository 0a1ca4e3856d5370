//! Runs the real binary, on seeded tiny models. One test binary keeps link time down.

mod bench;

mod bisect;

mod layers;

mod reported;

mod reports;

mod run;

mod shrink;
