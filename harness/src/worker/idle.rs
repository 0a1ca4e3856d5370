//! Processes that wait for their next session, because starting one takes seconds.

use std::ops::{Deref, DerefMut};
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::Launch;
use super::process::Process;
use super::wire::Request;
use crate::data::{Outcome, Setup};
use crate::support::Silent;

/// None while nobody has asked for processes to be kept.
static IDLE: Mutex<Option<Vec<(Launch, Process)>>> = Mutex::new(None);

/// While this lives, a reusable worker's process outlives its session.
pub struct KeepIdle(());

impl KeepIdle {
    pub fn begin() -> Self {
        idle().get_or_insert_default();
        Self(())
    }
}

impl Drop for KeepIdle {
    fn drop(&mut self) {
        let all = idle().take();
        // Idle workers hold no model, so they are killed: a clean exit of Python takes a second.
        all.into_iter().flatten().for_each(|(_, process)| process.kill());
    }
}

/// A process for the length of a session.
pub struct Lease {
    launch: Launch,
    process: Option<Process>,
}

impl Lease {
    /// Takes an idle process or a new one through `start`. `log` is part of its log's name.
    pub fn start(launch: &Launch, setup: &Setup, log: &str) -> Outcome<Self> {
        let process = Process::start(launch, setup, log, take(launch))?;
        Ok(Self { launch: launch.clone(), process: Some(process) })
    }
}

impl Deref for Lease {
    type Target = Process;

    fn deref(&self) -> &Process {
        self.process.as_ref().expect("only dropping takes it")
    }
}

impl DerefMut for Lease {
    fn deref_mut(&mut self) -> &mut Process {
        self.process.as_mut().expect("only dropping takes it")
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.process.take().into_iter().for_each(|process| put(&self.launch, process));
    }
}

/// Has the idle process of `launch` free its model, which it keeps between sessions.
pub fn unload(launch: &Launch) {
    if let Some(mut process) = take(launch) {
        if std::mem::take(&mut process.is_loaded) {
            let _ = process.call(&Request::Unload, &Silent);
        }
        put(launch, process);
    }
}

fn idle() -> MutexGuard<'static, Option<Vec<(Launch, Process)>>> {
    IDLE.lock().unwrap_or_else(PoisonError::into_inner)
}

fn take(launch: &Launch) -> Option<Process> {
    let mut idle = idle();
    let all = idle.as_mut()?;
    let index = all.iter().rposition(|(own, _)| own.is_same_program(launch))?;
    let mut process = all.remove(index).1;
    process.is_sound().then_some(process)
}

fn put(launch: &Launch, mut process: Process) {
    if launch.is_reusable
        && process.is_sound()
        && let Some(all) = idle().as_mut()
    {
        process.end_log();
        all.push((launch.clone(), process));
    }
}
