//! The launcher's main loop, for one attempt at a job. It turns the agents' events, signals and
//! timers into the supervisor's events, and carries out the supervisor's decisions.

mod agent_events;
mod debugging;
mod eviction;
mod profiling;
mod recovery;
mod resize;
mod silence;
mod state;

use std::io;
use std::time::{Duration, Instant};

use podrun_console::{Error, FailureKind};
use podrun_layout::Instance;
use podrun_log::debug;
use podrun_process::signals::SUSPENDING;
use podrun_process::{ExitReason, signals};
use podrun_protocol::{AgentCommand, OutputSource, Stream};

use self::state::Attempt;
use super::state::JobState;
use super::switch;
use crate::inbox::Message;
use crate::output::printer::PrinterEvent;
use crate::output::terminal::answer_ctrl_c;
use crate::setup::Prepared;
use crate::supervision::failure::Failure;
use crate::supervision::root_cause;
use crate::supervision::supervisor::{Decision, Event};

/// After a signal, how long we wait for a reader that does not take our last output.
const LAST_OUTPUT_TIMEOUT: Duration = Duration::from_secs(2);

/// Returns the attempt's failure, if it has one, and whether a restart may mend that.
pub(super) fn run(job: &mut JobState, prepared: Prepared) -> io::Result<(Option<Failure>, bool)> {
    let mut attempt = Attempt::start(job, prepared)?;
    while attempt.agents.all.iter().any(|agent| !agent.is_closed) {
        if let Some(event) = attempt.next_event() {
            attempt.on_event(event);
        }
    }
    Ok(attempt.finish())
}

impl Attempt<'_> {
    fn next_event(&mut self) -> Option<Event> {
        let (now, heartbeat) = (Instant::now(), self.agents.next_heartbeat);
        if self.deadline.take_if(|deadline| *deadline <= now).is_some() {
            Some(if self.awaits_suspect() { Event::SlowExit } else { Event::Deadline })
        } else if self.recovery.deadline.take_if(|deadline| *deadline <= now).is_some() {
            self.on_recovery_deadline();
            None
        } else if self.job.deadline.take_if(|end| *end <= now).is_some() {
            Some(Event::TimeLimit)
        } else if heartbeat <= now {
            self.on_heartbeat()
        } else if self.monitor.next_tick() <= now {
            self.job.record.save();
            let finding = self.monitor.tick(&self.agents);
            self.on_stall_finding(finding?)
        } else {
            let timers =
                [self.deadline, self.recovery.deadline, self.job.deadline, Some(heartbeat)];
            let timeout =
                timers.into_iter().flatten().fold(self.monitor.next_tick(), Instant::min) - now;
            match self.agents.filter(self.job.inbox.messages.recv_timeout(timeout).ok()?) {
                Ok(event) => event.and_then(|(host, event)| self.on_link_event(host, event)),
                Err(message) => self.on_message(message),
            }
        }
    }

    fn decide(&mut self, event: Event) {
        let (before, kind) = (self.supervisor.state, event.kind());
        self.watch_for_save(&event);
        self.watch_eviction(&event);
        let decision = self.supervisor.handle(event);
        if decision != Decision::Continue {
            self.job.recoveries.note_failure();
            debug!("from {before:?} to {:?} on {kind}: {decision:?}", self.supervisor.state);
        }
        let (command, timeout) = match decision {
            Decision::Continue => return,
            Decision::Abort => {
                return self.agents.live().into_iter().for_each(|host| self.lose(host));
            }
            Decision::Wait(timeout) => (None, timeout),
            Decision::Stop(signal, timeout) => (Some(AgentCommand::Stop(signal)), timeout),
            Decision::Terminate(timeout) => (Some(AgentCommand::Terminate), timeout),
            Decision::Kill(timeout) => (Some(AgentCommand::Signal(libc::SIGKILL)), timeout),
        };
        command.iter().for_each(|command| self.agents.send_to_all(command));
        if matches!(command, Some(AgentCommand::Stop(libc::SIGINT))) {
            answer_ctrl_c();
        }
        self.deadline = Instant::now().checked_add(timeout);
    }

    /// Hosts that have timed out are given up first, one in each call.
    fn on_heartbeat(&mut self) -> Option<Event> {
        if let Some((host, error)) = self.silences.timed_out(&self.agents) {
            self.lose(host);
            return Some(Event::HostLost(error));
        }
        self.silences.count(&self.agents, &self.printer);
        self.agents.heartbeat();
        self.look_for_lost_hosts();
        self.pass_turn_on();
        None
    }

    fn on_message(&mut self, message: Message) -> Option<Event> {
        match message {
            Message::Signal(signal) if SUSPENDING.contains(&signal) => {
                self.terminal.take_back();
                self.agents.suspend();
            }
            Message::Signal(signal) => {
                debug!("got {}", signals::describe(signal));
                self.was_signalled = true;
                return Some(Event::Signal(signal));
            }
            Message::Printer(PrinterEvent::WriteFailed(error)) => {
                return Some(Event::OutputLost(error));
            }
            Message::StatusRequest(client) => self.monitor.request_status(&self.agents, client),
            Message::Resize(request, client) => self.on_resize_request(request, client),
            Message::Profile(request, client) => self.on_profile_request(request, client),
            Message::Checked(id, outcome) => self.on_checked(id, *outcome),
            Message::Printer(_) | Message::Agent { .. } => {}
        }
        None
    }

    /// Returns whether the root cause is still open, and a running instance is likely to be it.
    fn awaits_suspect(&mut self) -> bool {
        let stderr = |instance: Instance| {
            let tail = self.tails.get(&OutputSource { instance, stream: Stream::Stderr });
            tail.map(|tail| tail.lines(Stream::Stderr)).unwrap_or_default()
        };
        let exits = self.supervisor.unexplained_exits();
        let suspect = exits.and_then(|all| root_cause::suspect(all, self.num_instances, stderr));
        if let Some(instance) = suspect
            && !std::mem::replace(&mut self.has_named_suspect, true)
        {
            let line =
                format!("podrun: waiting for instance {instance}, which may have failed first");
            self.printer.print_own(&[line]);
        }
        suspect.is_some()
    }

    fn finish(mut self) -> (Option<Failure>, bool) {
        self.terminal.take_back();
        let printed = self.finish_output();
        if self.supervisor.is_cancelled {
            switch::abandon(self.job, &Error::new("it was stopped"));
        }
        let mut failure =
            self.supervisor.failure.take().or(self.reported_failure.take().map(Into::into));
        if let Some(failure) = &mut failure {
            self.blame_eviction(failure);
            self.name_terminated_hosts(failure);
        }
        if let Err(code) = printed {
            // The error is silent, since printing it might block on the same reader.
            let error = failure.map_or(Error::silent(code), |Failure { error, .. }| Error {
                kind: error.kind,
                ..Error::silent(error.code)
            });
            return (Some(error.into()), false);
        }
        // The user's own arguments may have asked `mpirun` for a report.
        let is_asked = self.job.spec.resources.hosts.settings.mpi.arguments().next().is_some();
        if let Some(Failure { error, .. }) = &mut failure {
            self.add_outcome_of_recovery(error);
            let is_new =
                self.mpi_output.first().is_some_and(|first| !error.details.contains(first));
            if is_new && (is_asked || (!error.cause.is_empty() && error.kind == FailureKind::Other))
            {
                error.details.splice(..0, self.mpi_output.drain(..));
            }
        } else if is_asked {
            self.mpi_output.iter().for_each(|line| self.job.print(&format!("{line}\n")));
        }
        (failure, !self.is_refused && !self.supervisor.is_cancelled)
    }

    /// Waits until all output is out. If a signal cuts that short, returns its exit code.
    fn finish_output(&mut self) -> Result<(), u8> {
        self.printer.finish();
        let mut code = 1;
        let mut deadline = self.was_signalled.then(|| Instant::now() + LAST_OUTPUT_TIMEOUT);
        loop {
            let timeout =
                deadline.map_or(Duration::MAX, |end| end.saturating_duration_since(Instant::now()));
            match self.job.inbox.messages.recv_timeout(timeout) {
                Ok(Message::Printer(PrinterEvent::Finished)) => return Ok(()),
                Ok(Message::Printer(PrinterEvent::WriteFailed(error))) => {
                    self.supervisor.handle(Event::OutputLost(error));
                }
                Ok(Message::Signal(signal)) if SUSPENDING.contains(&signal) => signals::suspend(),
                // The job has ended, so the signal matters only if the output is stuck.
                Ok(Message::Signal(signal)) => {
                    code = ExitReason::Signal(signal).exit_code();
                    self.supervisor.is_cancelled = true;
                    if deadline.replace(Instant::now() + LAST_OUTPUT_TIMEOUT).is_some() {
                        return Err(code);
                    }
                }
                Ok(_) => {}
                Err(_) => return Err(code),
            }
        }
    }
}
