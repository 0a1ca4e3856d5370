//! Plumbing that knows nothing of models or verdicts.

pub mod child;
pub mod container;
mod error;
pub mod escape;
pub mod files;
pub mod http;
pub mod input;
pub mod interrupt;
pub mod kernels;
pub mod log;
mod progress;
pub mod secrets;
pub mod simd;
pub mod vectors;
pub mod words;

pub use error::{Error, Result};
pub use progress::{Progress, Silent};
pub use vectors::{Quadrature, median};
