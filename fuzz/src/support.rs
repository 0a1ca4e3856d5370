//! The parts of logitdiff's `support` that its parsers need.

#[path = "../../harness/src/support/container/mod.rs"]
pub mod container;
#[path = "../../harness/src/support/error.rs"]
mod error;
#[path = "../../harness/src/support/input/table.rs"]
pub mod input;

pub use error::{Error, Result};

pub mod interrupt {
    pub fn check() -> super::Result<()> {
        Ok(())
    }
}
