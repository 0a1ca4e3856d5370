//! Runs the real binary, on seeded tiny models. One test binary keeps link time down.

mod bench;

mod bisect;

mod layers;

mod reported;

mod run;

mod shrink;
