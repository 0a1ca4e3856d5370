//! Compiles plain loops for each kind of vector instruction, and picks one at run time.

/// Runs `work` with the CPU's widest vector instructions. `work` must be `#[inline(always)]`.
///
/// Passed directly to pulp, an `FnMut` closure is called through a shim that is compiled only for
/// the baseline CPU. The `FnOnce` bound here avoids the shim.
#[inline(always)]
pub fn widest<R>(work: impl FnOnce() -> R) -> R {
    pulp::Arch::new().dispatch(work)
}
