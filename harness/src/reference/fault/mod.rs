//! The known kinds of fault, and the mechanics that the simulator plants and a replay tests.

mod cells;
mod change;
mod heads;
mod hypothesis;
mod kind;
pub mod kinds;
mod lane;
mod lineup;
mod portion;
mod rotary;
mod shared_cache;
mod side_by_side;
mod softmax;

pub use cells::{KvCache, Overwrite};
pub use change::{AttentionFault, Change, Edit, PadQueries, Rounded, Site};
pub use hypothesis::{Hypothesis, Pad, Reuse};
pub use kind::{Arrival, Injection, KINDS, Kind, Search, Settings};
pub use lane::{Lane, Work};
pub use lineup::{Lineup, Stretch};
pub use portion::Portion;
pub use side_by_side::Lanes;
