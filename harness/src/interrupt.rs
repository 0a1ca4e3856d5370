//! Ctrl-C as an error, so that children are stopped and temporary files removed on the way out.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use crate::error::{Error, Result};

static REQUESTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// The first signal asks for a clean stop; a second one ends the process at once.
pub fn install() {
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        // A signal that cannot be hooked keeps its default action, which still stops us.
        let _ = signal_hook::flag::register_conditional_shutdown(signal, 130, REQUESTED.clone());
        let _ = signal_hook::flag::register(signal, REQUESTED.clone());
    }
}

pub fn requested() -> bool {
    REQUESTED.load(Ordering::Relaxed)
}

/// Every long loop and every wait calls this.
pub fn check() -> Result<()> {
    if requested() { Err(Error::Interrupted) } else { Ok(()) }
}
