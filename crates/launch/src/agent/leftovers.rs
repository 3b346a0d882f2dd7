//! Asks the processes that outlive their instances to end, before they are killed.
//!
//! When a job is stopped they have the instances' grace: a launch script dies of the signal at
//! once, while the program that it started may still be saving.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use procfs::process::Process;
use rustix::process::{Pid, Signal, getpgid};

use crate::orphans;

/// A script's `tee`, or Python's resource tracker, ends by itself and has last work to do.
const LINGER: Duration = Duration::from_millis(200);
const AFTER_SIGTERM: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Leftovers {
    /// The last signal that was to end the job, and the process groups that it went to.
    ending: Option<(Signal, HashSet<Pid>)>,
    asked: HashSet<Pid>,
}

impl Leftovers {
    pub fn note_signal(&mut self, signal: Signal, groups: impl Iterator<Item = Pid>) {
        if ![Signal::STOP, Signal::CONT].contains(&signal) {
            self.ending = Some((signal, groups.collect()));
        }
    }

    /// Returns when to call again, or `None` if none is left or their time is up.
    pub fn press(&mut self, last_exit: Instant) -> Option<Duration> {
        if !orphans::has_children() {
            return None;
        }
        let waited = last_exit.elapsed();
        let patience = match self.ending {
            Some((Signal::KILL, _)) => return None,
            // The launcher orders SIGKILL when the grace is over.
            Some(_) => AFTER_SIGTERM,
            None if waited < LINGER => return Some(LINGER - waited),
            None => (LINGER + AFTER_SIGTERM).checked_sub(waited)?,
        };
        for child in orphans::children() {
            if self.asked.insert(child) && !self.has_heard(child) {
                orphans::signal(child, Signal::TERM);
            }
        }
        Some(patience)
    }

    /// A second signal might cut its saving short.
    fn has_heard(&self, child: Pid) -> bool {
        self.ending.as_ref().is_some_and(|(signal, groups)| {
            getpgid(Some(child)).is_ok_and(|group| groups.contains(&group))
                && !ignores(child, *signal)
        })
    }
}

/// What a script starts with `&` ignores SIGINT, for one.
fn ignores(pid: Pid, signal: Signal) -> bool {
    let status = Process::new(pid.as_raw_pid()).and_then(|process| process.status());
    status.is_ok_and(|status| status.sigign >> (signal.as_raw() - 1) & 1 == 1)
}
