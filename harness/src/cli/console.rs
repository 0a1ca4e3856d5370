//! Results go to standard output; progress and errors go to standard error.

use std::io::{IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressStyle};

use crate::support::{Error, Progress, Result, escape, secrets};

const PLAIN_LINE_EVERY: Duration = Duration::from_secs(15);

static HAS_PRINTED: AtomicBool = AtomicBool::new(false);
static PRINT_ERROR: OnceLock<std::io::Error> = OnceLock::new();

pub fn print(text: &str) {
    HAS_PRINTED.store(true, Ordering::Relaxed);
    let mut stdout = std::io::stdout();
    let written = stdout.write_all(escape::ci_log(text).as_bytes()).and_then(|()| stdout.flush());
    // A closed pipe, as from `| head`, must not change the exit code.
    if let Some(error) = written.err().filter(|e| e.kind() != std::io::ErrorKind::BrokenPipe) {
        PRINT_ERROR.get_or_init(|| error);
    }
}

/// Fails if a result could not be printed.
pub fn check_printed() -> Result<(), Error> {
    let failed = |error| Err(Error::file("write to", "standard output".as_ref(), error));
    PRINT_ERROR.get().map_or(Ok(()), failed)
}

pub fn error_json(error: &Error) -> serde_json::Value {
    serde_json::json!({"message": error.to_string(), "help": error.remedy()})
}

/// Under `--json`, standard output holds one JSON document: the result, or else this.
pub fn print_error_as_json(error: &Error) {
    if std::env::args_os().any(|word| word == "--json") && !HAS_PRINTED.load(Ordering::Relaxed) {
        print(&format!("{:#}\n", serde_json::json!({"schema": 1, "error": error_json(error)})));
    }
}

fn print_aside(line: &str) {
    let _ = writeln!(
        std::io::stderr(),
        "{}",
        escape::ci_log(&escape::terminal_block(&secrets::redact(line)))
    );
}

pub fn print_error(error: &Error) {
    print_aside(&format!("error: {error}"));
    if let Some(remedy) = error.remedy() {
        print_aside(&format!("  help: {remedy}"));
    }
}

/// A bar on a terminal, and plain lines elsewhere.
#[derive(Default)]
pub struct Console {
    task: Mutex<Option<Task>>,
}

struct Task {
    name: String,
    bar: ProgressBar,
    last_line: Instant,
    /// When the first units were done, and how many. They bear the cost of starting up.
    first: Option<(Instant, u64)>,
}

/// Estimates the time left from the work after the `first` units, which took `elapsed`. None until
/// that work is 5% of the total.
fn time_left(first: u64, done: u64, total: u64, elapsed: Duration) -> Option<Duration> {
    let timed = done.checked_sub(first).filter(|&timed| timed > total / 20)?;
    Some(elapsed.mul_f64(total.checked_sub(done)? as f64 / timed as f64))
}

impl Console {
    fn task(&self) -> std::sync::MutexGuard<'_, Option<Task>> {
        self.task.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }
}

impl Progress for Console {
    fn begin(&self, task: &str, total: u64) {
        self.end();
        let name = escape::terminal_line(&secrets::redact(task));
        let bar = ProgressBar::new(total).with_message(name.clone());
        if std::io::stderr().is_terminal() && !bar.is_hidden() {
            let template = match total {
                0 => "{spinner} {msg} ({elapsed})",
                _ => "{msg} {wide_bar} {percent:>3}%{prefix}",
            };
            if let Ok(style) = ProgressStyle::with_template(template) {
                bar.set_style(style);
            }
            bar.enable_steady_tick(Duration::from_millis(200));
        } else {
            print_aside(&name);
        }
        *self.task() = Some(Task { name, bar, last_line: Instant::now(), first: None });
    }

    fn advance(&self, units: u64) {
        let Some(task) = &mut *self.task() else { return };
        task.bar.inc(units);
        let (done, total) = (task.bar.position(), task.bar.length().unwrap_or(0));
        if done == 0 || done >= total {
            return;
        }
        let (since, first) = *task.first.get_or_insert_with(|| (Instant::now(), done));
        let left = time_left(first, done, total, since.elapsed());
        let left =
            left.map_or_else(String::new, |it| format!(", about {} left", HumanDuration(it)));
        if !task.bar.is_hidden() {
            task.bar.set_prefix(left);
        } else if task.last_line.elapsed() >= PLAIN_LINE_EVERY {
            task.last_line = Instant::now();
            print_aside(&format!("{}: {}%{left}", task.name, done * 100 / total));
        }
    }

    fn note(&self, message: &str) {
        match &*self.task() {
            Some(task) => task.bar.suspend(|| print_aside(message)),
            None => print_aside(message),
        }
    }

    fn end(&self) {
        if let Some(task) = self.task().take() {
            task.bar.finish_and_clear();
        }
    }
}

impl Drop for Console {
    fn drop(&mut self) {
        self.end();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_start_gives_no_estimate() {
        let left = |done, seconds| time_left(1, done, 1201, Duration::from_secs(seconds));
        assert_eq!(left(1, 0), None);
        assert_eq!(left(2, 15), None);
        assert_eq!(left(301, 30), Some(Duration::from_secs(90)));
    }
}
