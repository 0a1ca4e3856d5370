//! Narrowing a failure down, and scanning text.

pub mod bisect;
pub mod layers;
pub mod rerun;
pub mod scan;
pub mod shrink;
