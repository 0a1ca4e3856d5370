//! How a device rounds. The twin, the simulator, scenarios, flags and workers share one value.

mod declared;
mod dtype;
mod format;
mod quant;
mod recipe;

pub use declared::{Declared, PRESETS};
pub use dtype::Dtype;
pub use quant::{Extent, Quant, Scale};
pub use recipe::{LongRope, Module, Modules, Recipe};
