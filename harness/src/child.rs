//! A child process that, with everything it starts, cannot outlive us.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdin, ChildStdout, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use crate::error::Result;
use crate::interrupt;

const POLL: Duration = Duration::from_millis(10);
const TIME_TO_TERMINATE: Duration = Duration::from_secs(2);

/// Waits for its input to close, which the kernel does even when SIGKILL ends us.
const GUARD: &str = "trap '' TERM HUP INT; read -r _; kill -s TERM 0; sleep 1; kill -s KILL 0";

/// A child in a process group of its own, which dropping this stops.
///
/// The terminal's Ctrl-C does not reach the group, so waits must watch [`interrupt`].
pub struct Group {
    child: Child,
    /// Leads the group, so the group's id cannot be reused until this is reaped.
    guard: Child,
}

impl Group {
    pub fn spawn(command: &mut Command) -> io::Result<Self> {
        let mut guard = Command::new("/bin/sh")
            .args(["-c", GUARD])
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()?;
        match command.process_group(guard.id() as i32).spawn() {
            Ok(child) => Ok(Self { child, guard }),
            Err(error) => {
                let _ = guard.kill();
                let _ = guard.wait();
                Err(error)
            }
        }
    }

    /// The child's input and output, where the command piped them.
    pub fn take_pipes(&mut self) -> (Option<ChildStdin>, Option<ChildStdout>) {
        (self.child.stdin.take(), self.child.stdout.take())
    }

    /// How the child ended, if it has.
    pub fn status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().ok().flatten()
    }

    /// How the child ended, or `None` if it is still running after `limit`.
    pub fn wait(&mut self, limit: Duration) -> Result<Option<ExitStatus>> {
        let status = self.wait_unless(limit, interrupt::requested);
        interrupt::check().map(|()| status)
    }

    fn wait_unless(&mut self, limit: Duration, give_up: fn() -> bool) -> Option<ExitStatus> {
        let start = Instant::now();
        while self.status().is_none() && start.elapsed() < limit && !give_up() {
            std::thread::sleep(POLL);
        }
        self.status()
    }

    /// Asks the whole group to stop, then makes it.
    pub fn stop(&mut self) {
        self.signal(libc::SIGTERM);
        self.wait_unless(TIME_TO_TERMINATE, || false);
        self.signal(libc::SIGKILL);
        // The child may have left the group. One stuck in a driver may never end, so the wait is bounded.
        let _ = self.child.kill();
        self.wait_unless(TIME_TO_TERMINATE * 5, || false);
    }

    fn signal(&self, signal: i32) {
        // SAFETY: killpg takes no pointers, and the unreaped guard keeps the id ours.
        unsafe { libc::killpg(self.guard.id() as i32, signal) };
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.stop();
        let _ = self.guard.wait();
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    /// The pipe reaches its end only once every process that holds it is gone.
    fn stubborn_family() -> (Group, ChildStdout) {
        let mut command = Command::new("sh");
        command.args(["-c", "(trap '' TERM; echo; exec sleep 600) & wait"]).stdout(Stdio::piped());
        let mut group = Group::spawn(&mut command).unwrap();
        let mut pipe = group.take_pipes().1.unwrap();
        pipe.read_exact(&mut [0]).unwrap();
        (group, pipe)
    }

    #[test]
    fn dropping_stops_grandchildren_that_ignore_sigterm() {
        let (mut group, mut pipe) = stubborn_family();
        assert_eq!(group.wait(POLL).unwrap(), None);
        drop(group);
        assert_eq!(pipe.read(&mut [0]).unwrap(), 0);
    }

    #[test]
    fn the_guard_stops_the_group_when_our_end_of_its_pipe_closes() {
        let (mut group, mut pipe) = stubborn_family();
        group.guard.stdin.take();
        assert_eq!(pipe.read(&mut [0]).unwrap(), 0);
    }
}
