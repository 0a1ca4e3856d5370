//! The known kinds of fault, and the mechanics that the simulator plants and a replay tests.

mod cells;
mod kinds;
mod lane;
mod rotary;
mod softmax;
mod twist;

pub use cells::{Cells, Graft};
pub use kinds::{KINDS, Kind};
pub use lane::{Lane, Lanes, Work};
pub use twist::{Change, PadQueries, Rounded, Twist};
