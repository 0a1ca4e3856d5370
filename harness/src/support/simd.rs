//! Compiles plain loops for each kind of vector instruction, and picks one at run time.

/// Runs `work` with the CPU's widest vectors. For that, it must be `#[inline(always)]`.
///
/// Given straight to pulp, a closure that could be called twice is reached through a shim, which
/// is compiled for the oldest CPUs alone. The `FnOnce` bound here avoids the shim.
#[inline(always)]
pub fn widest<R>(work: impl FnOnce() -> R) -> R {
    pulp::Arch::new().dispatch(work)
}
