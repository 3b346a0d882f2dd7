//! The state machine that ends a job. Pure: events go in, and decisions come out.
//!
//! `docs/architecture.md` has a diagram of its states.

use std::time::Duration;

use podrun_console::Error;
use podrun_process::subreaper;

use super::failure::{Failure, out_of_time, stopped_by};
use super::root_cause;
use super::root_cause::ExitReport;

/// How long the others run on after a secondary failure, so that the root cause can exit by itself.
const CAUSE_TIMEOUT: Duration = Duration::from_secs(3);
/// That wait is extended this often for an instance that seems to have failed, and is slow to exit.
const MAX_EXTENSIONS: usize = 10;
/// The time that a program has for its own saving, after a signal from outside.
const GRACE_AFTER_SIGNAL: Duration = Duration::from_secs(10);
/// The time to finish a step and save it, for programs that use our checkpoints.
pub(crate) const GRACE_TO_SAVE: Duration = Duration::from_secs(60);
/// After a failure the grace is short, since the others cannot finish their step.
const GRACE_AFTER_FAILURE: Duration = Duration::from_secs(1);

pub(crate) enum Event {
    Exited(Box<ExitReport>),
    /// The launcher got a signal.
    Signal(i32),
    /// An agent got a signal. `pkill` and schedulers signal both, so it is never a second Ctrl-C.
    AgentSignal(i32),
    /// Our output cannot be written any more.
    OutputLost(Error),
    /// The launcher has found a failure itself, such as a stall.
    Fault(Failure),
    /// The attempt has failed, but the instances can still make a step and save it.
    SaveAndFail(Failure),
    /// A host or its agent is lost, so the instances' connection errors are not the root cause.
    HostLost(Error),
    /// Open MPI has failed. An instance's exit may yet turn out to be the root cause.
    MpiFailed(Error),
    TimeLimit,
    /// An agent has asked its instances for a last step, in place of signalling them.
    Saving,
    /// An agent lets instances finish the checkpoint that they are writing, before it ends them.
    AwaitingWrites,
    /// That agent's instances have finished writing.
    WritesEnded,
    /// The wait for the root cause is over, but the likely instance has yet to exit.
    SlowExit,
    /// The last decision's time has passed.
    Deadline,
}

impl Event {
    /// Names it for the debug log, which must not get the output that some events hold.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Exited(_) => "an instance's exit",
            Self::Signal(_) => "a signal",
            Self::AgentSignal(_) => "a signal to an agent",
            Self::OutputLost(_) => "lost output",
            Self::Fault(_) => "a fault that the launcher has found",
            Self::SaveAndFail(_) => "a failure that leaves time to save",
            Self::HostLost(_) => "a lost host",
            Self::MpiFailed(_) => "a failure of MPI",
            Self::TimeLimit => "the time limit",
            Self::Saving => "the start of a last step",
            Self::AwaitingWrites => "a checkpoint that is being written",
            Self::WritesEnded => "the end of a checkpoint's writing",
            Self::SlowExit => "a suspect's slow exit",
            Self::Deadline => "the deadline",
        }
    }
}

/// What the launcher does next. Each duration is the time until the next [`Event::Deadline`].
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Decision {
    Continue,
    Wait(Duration),
    /// Have the instances save and stop, or else pass the signal on.
    Stop(i32, Duration),
    /// End the instances without a save.
    Terminate(Duration),
    Kill(Duration),
    /// The agents do not answer, so close their links.
    Abort,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum State {
    #[default]
    Running,
    /// There are only secondary failures so far.
    AwaitingCause,
    /// The instances make a last step, and save it.
    Saving,
    /// The instances have been told to end, and have their grace.
    Stopping,
    Killing,
}

#[derive(Default)]
pub(crate) struct Supervisor {
    grace: Option<Duration>,
    pub state: State,
    /// The exits from before we told anyone to stop. Later ones are our own doing.
    exits: Vec<ExitReport>,
    /// What has ended the job, if anything has.
    pub failure: Option<Failure>,
    /// Whether `failure` is a secondary one, for want of a root cause.
    is_unexplained: bool,
    extensions: usize,
    /// The number of hosts that wait for a checkpoint to be written.
    awaited_writes: usize,
    /// Whether the job was ended from outside, so that it must not start again.
    pub is_cancelled: bool,
}

impl Supervisor {
    pub fn new(grace: Option<Duration>) -> Self {
        Self { grace, ..Self::default() }
    }

    /// Returns the exits so far, as long as we would wait for one that explains them.
    pub fn unexplained_exits(&self) -> Option<&[ExitReport]> {
        (self.state == State::AwaitingCause && self.extensions < MAX_EXTENSIONS)
            .then_some(&self.exits)
    }

    pub fn handle(&mut self, event: Event) -> Decision {
        use State::{AwaitingCause, Killing, Running, Saving, Stopping};
        self.is_cancelled |=
            matches!(event, Event::Signal(_) | Event::OutputLost(_) | Event::TimeLimit);
        match (self.state, event) {
            (Running | AwaitingCause, Event::Exited(exit)) => self.on_exit(*exit),
            (Running | AwaitingCause, Event::Signal(signal) | Event::AgentSignal(signal)) => {
                self.stop(signal, stopped_by(signal))
            }
            (Running, Event::TimeLimit) => self.stop(libc::SIGTERM, out_of_time()),
            (Running, Event::Fault(failure)) => self.blame(failure).terminate(),
            (Running, Event::SaveAndFail(failure)) => {
                self.blame(failure.clone()).stop(libc::SIGTERM, failure.error)
            }
            (Running, Event::OutputLost(error))
            | (Running | AwaitingCause, Event::HostLost(error)) => {
                self.blame(error.into()).terminate()
            }
            (_, Event::HostLost(error)) if self.is_unexplained => {
                self.blame(error.into());
                Decision::Continue
            }
            (Running, Event::MpiFailed(error)) => self.blame(error.into()).await_cause(),
            (AwaitingCause, Event::SlowExit) => {
                self.extensions += 1;
                self.await_cause()
            }
            (AwaitingCause, Event::Deadline) => self.terminate(),
            (Stopping, Event::AwaitingWrites) => {
                self.awaited_writes += 1;
                Decision::Wait(self.grace.unwrap_or(GRACE_TO_SAVE))
            }
            (Stopping, Event::WritesEnded) => {
                self.awaited_writes = self.awaited_writes.saturating_sub(1);
                match self.awaited_writes {
                    0 => Decision::Wait(self.grace.unwrap_or(GRACE_AFTER_FAILURE)),
                    _ => Decision::Continue,
                }
            }
            (Stopping, Event::Saving) => {
                self.state = Saving;
                Decision::Wait(self.grace.unwrap_or(GRACE_TO_SAVE))
            }
            (Saving, Event::Exited(exit)) => self.on_exit_while_saving(&exit),
            (Saving | Stopping, Event::Deadline | Event::Signal(libc::SIGINT)) => self.kill(),
            (Stopping | Killing, Event::Exited(exit)) => {
                if let Some(failure) = self.failure.as_mut().filter(|_| self.is_unexplained) {
                    self.is_unexplained = !exit.add_as_suspect(&mut failure.error);
                }
                Decision::Continue
            }
            (Killing, Event::Deadline) => Decision::Abort,
            _ => Decision::Continue,
        }
    }

    fn on_exit(&mut self, exit: ExitReport) -> Decision {
        let matters = exit.is_failure() || self.state == State::AwaitingCause;
        let is_saved = exit.saved_stop().is_some();
        self.exits.push(exit);
        let Some(cause) = matters.then(|| root_cause::find(&self.exits)).flatten() else {
            return Decision::Continue;
        };
        (self.failure, self.is_unexplained) = (Some(cause.failure), !cause.is_final);
        if is_saved {
            // The others have saved the same step, and are exiting too.
            self.state = State::Stopping;
            Decision::Wait(self.grace.unwrap_or(GRACE_AFTER_SIGNAL))
        } else if cause.is_final {
            self.terminate()
        } else if self.state == State::Running {
            self.await_cause()
        } else {
            Decision::Continue
        }
    }

    /// The first exit tells whether the last step was saved.
    fn on_exit_while_saving(&mut self, exit: &ExitReport) -> Decision {
        let Some(Failure { error, .. }) = &mut self.failure else { return Decision::Continue };
        if let Some((_, step)) = exit.saved_stop() {
            error.cause += &format!("; step {step} is saved");
            self.state = State::Stopping;
        } else if exit.is_failure() {
            let Error { cause, details, .. } = exit.failure("").error;
            error.details = details;
            error.cause += &format!(", and did not save: {cause}");
            return self.terminate();
        }
        Decision::Continue
    }

    fn blame(&mut self, failure: Failure) -> &mut Self {
        (self.failure, self.is_unexplained) = (Some(failure), false);
        self
    }

    fn await_cause(&mut self) -> Decision {
        self.state = State::AwaitingCause;
        Decision::Wait(CAUSE_TIMEOUT)
    }

    fn stop(&mut self, signal: i32, error: Error) -> Decision {
        self.failure.get_or_insert(error.into());
        self.state = State::Stopping;
        Decision::Stop(signal, self.grace.unwrap_or(GRACE_AFTER_SIGNAL))
    }

    fn terminate(&mut self) -> Decision {
        self.state = State::Stopping;
        Decision::Terminate(self.grace.unwrap_or(GRACE_AFTER_FAILURE))
    }

    fn kill(&mut self) -> Decision {
        if let Some(Failure { error, .. }) = &mut self.failure {
            let what = match self.awaited_writes {
                0 => "what was still running was killed",
                _ => "a checkpoint that was still being written was given up; see --grace",
            };
            error.details.insert(0, format!("podrun: {what}"));
            if self.state == State::Saving {
                error.cause += ", and was killed before it had saved; see --grace";
            }
        }
        self.state = State::Killing;
        Decision::Kill(2 * subreaper::KILL_TIMEOUT)
    }
}

#[cfg(test)]
mod tests;
