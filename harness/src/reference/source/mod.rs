//! Where the right logits come from: our own decoder, or a worker.

mod candle;
mod choice;
mod interface;
mod worker;

pub use candle::Candle;
pub use choice::{Choice, Kind};
pub use interface::Source;
pub use worker::Workers;
