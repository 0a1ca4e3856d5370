//! A child process that, with everything it starts, cannot outlive us.
//!
//! A descendant can leave its process group with `setsid`, and can change its environment and its
//! parent. So on Linux each group is also marked with a unique value of RLIMIT_LOCKS, which every
//! descendant inherits, and which the kernel shows in /proc but does not enforce.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdin, ChildStdout, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use crate::support::{Result, interrupt};

const POLL: Duration = Duration::from_millis(10);
const TIME_TO_TERMINATE: Duration = Duration::from_secs(2);

/// A shell script that kills the marked processes once its standard input closes. The kernel closes
/// that pipe even when we die of SIGKILL.
const GUARD: &str = r#"trap '' TERM HUP INT; read -r _
signal() {
    for pid in $(grep -ls "^Max file locks  *$1 " /proc/[0-9]*/limits | cut -d/ -f3); do
        [ "$pid" = $$ ] || kill -s "$2" "$pid"
    done
    kill -s "$2" 0
}
signal "$1" TERM; sleep 1; signal "$1" KILL"#;

/// A child in its own process group. Dropping the `Group` stops every process in it.
///
/// The terminal's Ctrl-C does not reach the group, so waits must watch [`interrupt`].
pub struct Group {
    child: Child,
    /// The group's leader. The group's id cannot be reused until the guard is reaped.
    guard: Child,
    mark: u64,
}

impl Group {
    pub fn spawn(command: &mut Command) -> io::Result<Self> {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let mark =
            u64::from(std::process::id()) << 32 | u64::from(COUNT.fetch_add(1, Ordering::Relaxed));
        // Under `bisect` this process is marked too. The guard takes the new mark, so that it
        // outlives us.
        let mut guard = with_mark(&mut Command::new("/bin/sh"), mark)
            .args(["-c", GUARD, "guard", &mark.to_string()])
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()?;
        match with_mark(command, mark).process_group(guard.id() as i32).spawn() {
            Ok(child) => Ok(Self { child, guard, mark }),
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

    /// Sends the group SIGTERM, and then SIGKILL.
    pub fn stop(&mut self) {
        self.signal(Signal::TERM);
        self.wait_unless(TIME_TO_TERMINATE, || false);
        // The child may have left the group. A child stuck in a driver may never exit, so the wait
        // has a limit.
        let _ = self.child.kill();
        let start = Instant::now();
        while (self.signal(Signal::KILL) || self.status().is_none())
            && start.elapsed() < TIME_TO_TERMINATE * 5
        {
            std::thread::sleep(POLL);
        }
    }

    /// Says whether any marked process was still running.
    fn signal(&self, signal: Signal) -> bool {
        // The unreaped guard keeps the group's id ours.
        let group = Pid::from_child(&self.guard);
        let _ = kill_process_group(group, signal);
        let marked = marked(self.mark);
        let has_left = |pid: &&Pid| rustix::process::getpgid(Some(**pid)) != Ok(group);
        marked.iter().filter(has_left).for_each(|&pid| _ = kill_process(pid, signal));
        !marked.is_empty()
    }
}

fn with_mark(command: &mut Command, _mark: u64) -> &mut Command {
    #[cfg(target_os = "linux")]
    {
        use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
        let limit = Rlimit { current: Some(_mark), ..getrlimit(Resource::Locks) };
        // If the hard limit is too low to set the mark, only the process group is stopped.
        let set = move || setrlimit(Resource::Locks, limit).or(Ok(()));
        // SAFETY: the closure makes one system call, and allocates nothing.
        unsafe { command.pre_exec(set) };
    }
    command
}

/// The processes that have `mark`, except zombies.
fn marked(mark: u64) -> Vec<Pid> {
    let mark = mark.to_string();
    let if_marked = |entry: std::fs::DirEntry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let read = |name| std::fs::read_to_string(entry.path().join(name)).ok();
        let limits = read("limits")?;
        let own = limits.split_once("Max file locks")?.1.split_whitespace().next()?;
        (own == mark && !read("status")?.contains("State:\tZ")).then_some(pid)
    };
    std::fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(if_marked).collect()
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
        // The second is an orphan in a session of its own, with no environment.
        let script = r#"(trap '' TERM; echo; exec sleep 600) &
            (setsid env -i sh -c "trap '' TERM; echo; exec sleep 600" &); wait"#;
        command.args(["-c", script]).stdout(Stdio::piped());
        let mut group = Group::spawn(&mut command).unwrap();
        let mut pipe = group.take_pipes().1.unwrap();
        pipe.read_exact(&mut [0; 2]).unwrap();
        (group, pipe)
    }

    #[test]
    fn dropping_stops_descendants_that_ignore_sigterm_or_leave_the_group() {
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
