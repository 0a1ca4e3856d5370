//! Takes a finding of a saved run back to the device, for `shrink` and `layers`.

mod device;
mod failed;

pub use device::Device;
pub use failed::Failed;
