//! Runs several jobs. A launcher takes over its process, so each is a child of ours.

use std::cell::Cell;
use std::io;
use std::os::fd::AsFd;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use podrun_net::message;
use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::protocol::Status;
use crate::readiness::readable;
use crate::signals::{self, Signals};
use crate::{Kind, Outcome};

/// Holds this process's signals, so that it ends only after its jobs, and can clean up.
pub struct Series {
    signals: Signals,
    stopped_by: Cell<Option<i32>>,
}

fn cannot_launch(error: io::Error) -> Outcome {
    Outcome::failure(1, format!("cannot start the launcher: {error}"))
}

impl Series {
    /// Call it before any thread starts.
    pub fn new() -> Result<Self, Outcome> {
        let failure = |error| Outcome::failure(1, format!("cannot watch for signals: {error}"));
        let signals = Signals::capture(&[libc::SIGCHLD]).map_err(failure)?;
        Ok(Self { signals, stopped_by: Cell::new(None) })
    }

    /// Runs `launcher`, which reports its failure itself.
    pub fn run(&self, launcher: Command, job: &impl Serialize) -> Result<(), Outcome> {
        let code = self.wait(&mut [&mut self.start(launcher, job, &mut [])?])?.1?;
        self.check()?;
        if code == 0 { Ok(()) } else { Err(Outcome { code, ..Outcome::default() }) }
    }

    /// Starts `launcher`, which gets `job` from [`next_in_series`], unless a signal has come.
    pub fn start(
        &self,
        mut launcher: Command,
        job: &impl Serialize,
        running: &mut [&mut Child],
    ) -> Result<Child, Outcome> {
        while let Ok([true]) = readable([self.signals.as_fd()], Some(Duration::ZERO)) {
            self.take_signal(running).map_err(cannot_launch)?;
        }
        self.check()?;
        let mut child = launcher.stdin(Stdio::piped()).spawn().map_err(cannot_launch)?;
        // Not as arguments, which every user can read. If the child is gone, its status tells.
        let _ = child.stdin.take().map(|stdin| message::send(stdin, job));
        Ok(child)
    }

    /// Waits until one of `running` has ended. Returns its place, and its exit code.
    pub fn wait(
        &self,
        running: &mut [&mut Child],
    ) -> Result<(usize, Result<u8, Outcome>), Outcome> {
        loop {
            for (place, child) in running.iter_mut().enumerate() {
                match child.try_wait().map_err(cannot_launch)?.map(Status::from) {
                    Some(Status::Code(code)) => return Ok((place, Ok(code))),
                    Some(status @ Status::Signal(signal)) => {
                        let why =
                            format!("the launcher was killed by {}", signals::describe(signal));
                        return Ok((place, Err(Outcome::failure(status.exit_code(), why))));
                    }
                    None => {}
                }
            }
            self.take_signal(running).map_err(cannot_launch)?;
        }
    }

    /// An error, without words, once a signal has asked this process to end.
    pub fn check(&self) -> Result<(), Outcome> {
        self.stopped_by.get().map_or(Ok(()), |signal| {
            let code = Status::Signal(signal).exit_code();
            Err(Outcome { code, kind: Kind::Stopped, ..Outcome::default() })
        })
    }

    fn take_signal(&self, running: &[&mut Child]) -> io::Result<()> {
        let (signal, sender) = self.signals.next()?;
        if signal == libc::SIGCHLD {
            return Ok(());
        }
        self.stopped_by.set(Some(signal));
        // A signal from the terminal has no sender, and has reached the children too.
        let Some(signal) = sender.and(Signal::from_named_raw(signal)) else { return Ok(()) };
        Ok(running.iter().try_for_each(|child| kill_process(Pid::from_child(child), signal))?)
    }
}

/// The job of a launcher that a [`Series`] started. This process will die with its parent.
pub fn next_in_series<T: DeserializeOwned>() -> Result<T, Outcome> {
    let tied = set_parent_process_death_signal(Some(Signal::KILL)).map_err(io::Error::from);
    tied.and_then(|()| message::receive(io::stdin()))
        .map_err(|error| Outcome::failure(1, format!("cannot read the job: {error}")))
}
