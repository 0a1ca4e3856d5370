//! Ctrl-C as an error, so that children are stopped and temporary files removed on the way out.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use crate::support::{Error, Result};

static REQUESTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// The first signal asks for a clean stop; a second one ends the process at once.
pub fn install() {
    // `nohup` protects a run by ignoring SIGHUP, which a hook would undo.
    for signal in [SIGINT, SIGTERM].into_iter().chain((!is_ignored(SIGHUP)).then_some(SIGHUP)) {
        // If a handler cannot be installed, the signal's default action still stops the process.
        let _ = signal_hook::flag::register_conditional_shutdown(signal, 130, REQUESTED.clone());
        let _ = signal_hook::flag::register(signal, REQUESTED.clone());
    }
}

fn is_ignored(signal: i32) -> bool {
    // SAFETY: zeros are a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

pub fn requested() -> bool {
    REQUESTED.load(Ordering::Relaxed)
}

/// Every long loop and every wait calls this.
pub fn check() -> Result<()> {
    if requested() { Err(Error::Interrupted) } else { Ok(()) }
}

/// Sleeps, unless Ctrl-C comes first.
pub fn sleep(length: Duration) -> Result<()> {
    let start = Instant::now();
    while start.elapsed() < length && !requested() {
        std::thread::sleep(length.min(Duration::from_millis(50)));
    }
    check()
}
