//! Decides when a job ends, and how hard. Pure: events go in, and decisions come out.

use std::time::Duration;

use crate::protocol::Status;
use crate::verdict::{self, Death};
use crate::{Kind, Outcome, orphans, signals};

/// How long the others run on after an echo, so that its cause can exit with its own code.
const INQUIRY: Duration = Duration::from_secs(3);
/// It is prolonged this often for an instance that seems to have failed, and is slow to exit.
const MAX_EXTENSIONS: usize = 10;
/// Time to save, after a signal from outside.
const GRACE_AFTER_SIGNAL: Duration = Duration::from_secs(10);
/// Time to finish a step and save it, for programs that use our checkpoints.
const GRACE_TO_SAVE: Duration = Duration::from_secs(60);
/// After a failure the others have nothing to agree on.
const GRACE_AFTER_FAILURE: Duration = Duration::from_secs(1);

pub(crate) enum Event {
    Death(Box<Death>),
    /// The launcher got a signal.
    Signal(i32),
    /// The agent got one. `pkill` and schedulers signal both, so it is never a second Ctrl-C.
    AgentSignal(i32),
    /// Our output cannot be written any more.
    OutputLost(Outcome),
    /// The launcher has found a fault itself, such as a stall.
    Fault(Outcome),
    /// A host or its agent is lost. That explains any echo.
    Lost(Outcome),
    /// Something has failed that an instance's death may yet explain.
    Trouble(Outcome),
    TimeLimit,
    /// The agent has asked the instances for a last step, and has not signalled them.
    Saving,
    /// A host lets instances finish the checkpoint that they are writing, before it ends them.
    WriteAwaited,
    /// They have.
    WriteEnded,
    /// The wait for a cause is over, but the likely one has yet to exit.
    SlowExit,
    /// The last decision's time has passed.
    Deadline,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Decision {
    CarryOn,
    /// Let the instances run, but only for this long.
    Wait(Duration),
    /// Pass the signal on, or have the instances save and stop. Then wait for this long.
    Stop(i32, Duration),
    /// End the instances without a save, and wait for this long.
    Terminate(Duration),
    Kill(Duration),
    /// Agents do not answer: end them.
    Abandon,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Running,
    Inquiring,
    Saving,
    Stopping,
    Killing,
}

pub(crate) struct Supervisor {
    grace: Option<Duration>,
    phase: Phase,
    /// Those from before we told anyone to stop. Later ones are our own doing.
    deaths: Vec<Death>,
    outcome: Option<Outcome>,
    /// Whether the outcome blames an echo, for want of a cause.
    is_unexplained: bool,
    extensions: usize,
    /// The hosts that wait for a checkpoint to be written.
    awaited_writes: usize,
    /// Whether the job was ended from outside, so that it must not start again.
    pub is_unwanted: bool,
}

pub(crate) fn stopped_by(signal: i32) -> Outcome {
    let cause = format!("the job was stopped by {}", signals::describe(signal));
    Outcome { kind: Kind::Stopped, ..Outcome::failure(Status::Signal(signal).exit_code(), cause) }
}

pub(crate) fn out_of_time() -> Outcome {
    Outcome { kind: Kind::TimeLimit, ..Outcome::failure(124, "the job reached its time limit") }
}

impl Supervisor {
    pub fn new(grace: Option<Duration>) -> Self {
        Self {
            grace,
            phase: Phase::Running,
            deaths: Vec::new(),
            outcome: None,
            is_unexplained: false,
            extensions: 0,
            awaited_writes: 0,
            is_unwanted: false,
        }
    }

    /// What has ended the job, if anything has.
    pub fn outcome(&self) -> Option<&Outcome> {
        self.outcome.as_ref()
    }

    /// The deaths so far, as long as we would wait for one that explains them.
    pub fn unexplained_deaths(&self) -> Option<&[Death]> {
        (self.phase == Phase::Inquiring && self.extensions < MAX_EXTENSIONS).then_some(&self.deaths)
    }

    pub fn handle(&mut self, event: Event) -> Decision {
        self.is_unwanted |=
            matches!(event, Event::Signal(_) | Event::OutputLost(_) | Event::TimeLimit);
        match (self.phase, event) {
            (Phase::Running | Phase::Inquiring, Event::Death(death)) => self.weigh(*death),
            (
                Phase::Running | Phase::Inquiring,
                Event::Signal(signal) | Event::AgentSignal(signal),
            ) => self.stop(signal, stopped_by(signal)),
            (Phase::Running, Event::TimeLimit) => self.stop(libc::SIGTERM, out_of_time()),
            (Phase::Running, Event::OutputLost(outcome) | Event::Fault(outcome)) => {
                self.outcome = Some(outcome);
                self.terminate()
            }
            (Phase::Running | Phase::Inquiring, Event::Lost(outcome)) => {
                (self.outcome, self.is_unexplained) = (Some(outcome), false);
                self.terminate()
            }
            (_, Event::Lost(outcome)) if self.is_unexplained => {
                (self.outcome, self.is_unexplained) = (Some(outcome), false);
                Decision::CarryOn
            }
            (Phase::Running, Event::Trouble(outcome)) => {
                (self.outcome, self.phase) = (Some(outcome), Phase::Inquiring);
                Decision::Wait(INQUIRY)
            }
            (Phase::Inquiring, Event::SlowExit) => {
                self.extensions += 1;
                Decision::Wait(INQUIRY)
            }
            (Phase::Inquiring, Event::Deadline) => self.terminate(),
            (Phase::Stopping, Event::WriteAwaited) => {
                self.awaited_writes += 1;
                Decision::Wait(self.grace.unwrap_or(GRACE_TO_SAVE))
            }
            (Phase::Stopping, Event::WriteEnded) => {
                self.awaited_writes = self.awaited_writes.saturating_sub(1);
                match self.awaited_writes {
                    0 => Decision::Wait(self.grace.unwrap_or(GRACE_AFTER_FAILURE)),
                    _ => Decision::CarryOn,
                }
            }
            (Phase::Stopping, Event::Saving) => {
                self.phase = Phase::Saving;
                Decision::Wait(self.grace.unwrap_or(GRACE_TO_SAVE))
            }
            (Phase::Saving, Event::Death(death)) => self.note_save(&death),
            (Phase::Saving | Phase::Stopping, Event::Deadline | Event::Signal(libc::SIGINT)) => {
                if let Some(outcome) = &mut self.outcome {
                    let line = match self.awaited_writes {
                        0 => "podrun: what was still running was killed",
                        _ => {
                            "podrun: a checkpoint that was still being written was given up; see --grace"
                        }
                    };
                    outcome.details.insert(0, line.into());
                    if let Some(cause) =
                        outcome.cause.as_mut().filter(|_| self.phase == Phase::Saving)
                    {
                        *cause += ", and was killed before it had saved; see --grace";
                    }
                }
                self.kill()
            }
            (Phase::Stopping | Phase::Killing, Event::Death(death)) => {
                if let Some(outcome) = self.outcome.as_mut().filter(|_| self.is_unexplained) {
                    self.is_unexplained = !death.add_as_suspect(outcome);
                }
                Decision::CarryOn
            }
            (Phase::Killing, Event::Deadline) => Decision::Abandon,
            _ => Decision::CarryOn,
        }
    }

    /// The first exit tells whether the last step was saved.
    fn note_save(&mut self, death: &Death) -> Decision {
        let Some(Outcome { details, cause: Some(cause), .. }) = &mut self.outcome else {
            return Decision::CarryOn;
        };
        if let Some((_, step)) = death.saved_stop() {
            *cause += &format!("; step {step} is saved");
            self.phase = Phase::Stopping;
        } else if death.is_failure() {
            let failure = death.outcome("");
            *details = failure.details;
            *cause += &format!(", and did not save: {}", failure.cause.unwrap_or_default());
            return self.terminate();
        }
        Decision::CarryOn
    }

    fn weigh(&mut self, death: Death) -> Decision {
        let is_news = death.is_failure() || self.phase == Phase::Inquiring;
        let is_saved = death.saved_stop().is_some();
        self.deaths.push(death);
        let Some(verdict) = is_news.then(|| verdict::judge(&self.deaths)).flatten() else {
            return Decision::CarryOn;
        };
        (self.outcome, self.is_unexplained) = (Some(verdict.outcome), !verdict.is_final);
        if is_saved {
            // The others are on their way out too.
            self.phase = Phase::Stopping;
            Decision::Wait(self.grace.unwrap_or(GRACE_AFTER_SIGNAL))
        } else if verdict.is_final {
            self.terminate()
        } else if self.phase == Phase::Running {
            self.phase = Phase::Inquiring;
            Decision::Wait(INQUIRY)
        } else {
            Decision::CarryOn
        }
    }

    fn stop(&mut self, signal: i32, outcome: Outcome) -> Decision {
        self.outcome.get_or_insert(outcome);
        self.phase = Phase::Stopping;
        Decision::Stop(signal, self.grace.unwrap_or(GRACE_AFTER_SIGNAL))
    }

    fn terminate(&mut self) -> Decision {
        self.phase = Phase::Stopping;
        Decision::Terminate(self.grace.unwrap_or(GRACE_AFTER_FAILURE))
    }

    fn kill(&mut self) -> Decision {
        self.phase = Phase::Killing;
        Decision::Kill(2 * orphans::KILL_PATIENCE)
    }
}

#[cfg(test)]
mod tests;
