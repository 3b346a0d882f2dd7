//! Handles what the agents send. What needs a decision becomes an event for the supervisor.

use std::time::Duration;

use podrun_console::{Error, FailureKind};
use podrun_layout::Instance;
use podrun_process::ExitReason;
use podrun_protocol::{AgentCommand, AgentEvent, Exit, OutputSource};
use podrun_rendezvous::Report;
use rustix::process::{self, Pid, Signal};

use super::state::Attempt;
use crate::engine::local::agent_died;
use crate::inbox::LinkEvent;
use crate::job::{progress, switch};
use crate::output::terminal::Terminal;
use crate::supervision::root_cause::{ExitReport, passed_limit};
use crate::supervision::supervisor::Event;

const LOADS_MPI: &str = "podrun: warning: the program loads MPI, but MPI knows nothing of the \
                         other instances; give `--engine mpi` to make them ranks";

impl Attempt<'_> {
    pub(super) fn on_link_event(&mut self, host: usize, event: LinkEvent) -> Option<Event> {
        self.silences.times[host] = Duration::ZERO;
        match event {
            LinkEvent::Received(event) => self.on_agent_event(host, event),
            LinkEvent::Closed(reason) => {
                let error = self.agents.explain_loss(host, reason);
                if error.kind == FailureKind::Stopped {
                    self.note_eviction(host);
                }
                self.lose(host);
                Some(Event::HostLost(error))
            }
            LinkEvent::Connecting | LinkEvent::Connected(_) => None,
        }
    }

    fn on_agent_event(&mut self, host: usize, event: AgentEvent) -> Option<Event> {
        let name = self.agents.name(host);
        match event {
            AgentEvent::Starting => self.job.print_warnings(),
            AgentEvent::Output(source, chunk) => {
                self.tails.entry(source).or_default().push(&chunk);
                self.printer.print(source, chunk);
            }
            AgentEvent::Exited(exit) => return Some(self.on_exit(host, *exit)),
            AgentEvent::Suspended { instance, group, signal } if self.agents.all[host].is_local => {
                self.on_suspended(host, instance, Pid::from_raw(group)?, signal);
            }
            AgentEvent::Signalled(signal) => {
                if signal == libc::SIGTERM {
                    self.terminated.insert(host);
                    self.note_eviction(host);
                }
                return Some(Event::AgentSignal(signal));
            }
            AgentEvent::Saving => return Some(Event::Saving),
            AgentEvent::AbleToSave(is_able) => self.on_able_to_save(host, is_able),
            AgentEvent::AwaitingWrites => return Some(Event::AwaitingWrites),
            AgentEvent::WritesEnded => return Some(Event::WritesEnded),
            AgentEvent::Samples(purpose, mut samples) => {
                let name = (self.host_ids.len() > 1).then_some(name);
                samples.iter_mut().for_each(|sample| sample.host = name.map(Into::into));
                let finding = self.monitor.add_samples(host, purpose, samples);
                self.record_stretch();
                return self.on_stall_finding(finding?);
            }
            AgentEvent::Debugger(instance, event) => self.on_debugger(host, instance, event),
            AgentEvent::OverLimit { instance, bytes, limit } => {
                let cause = format!("instance {instance} on host {name} {}", passed_limit(limit));
                self.monitor.note_memory(instance, bytes);
                // It is killed at once, since it may go on growing for the whole grace.
                self.agents.send(host, &AgentCommand::Kill(instance));
                let error =
                    Error { kind: FailureKind::OutOfMemory, ..Error::with_code(137, cause) };
                return Some(Event::Fault(error.into()));
            }
            AgentEvent::Report(report) => self.on_report(report),
            AgentEvent::Profile(event) => self.on_profile_event(host, event),
            AgentEvent::StdinWritten => self.forward_stdin(),
            AgentEvent::MpiDaemonWanted(index, line) => {
                self.agents.send(*self.host_ids.get(index)?, &AgentCommand::StartMpiDaemon(line))
            }
            AgentEvent::MpiFailed(error) if self.running.iter().any(|&count| count > 0) => {
                return Some(Event::MpiFailed(self.agents.with_host_name(host, error)));
            }
            AgentEvent::MpiOutput(lines) => self.mpi_output.extend(lines),
            // A host whose instances have ended no longer listens.
            AgentEvent::Unreachable(other, why) if self.running.get(other) > Some(&0) => {
                let other = self.agents.name(other);
                let cause = format!("host {name} cannot reach host {other} ({why})");
                return Some(Event::Fault(Error::new(cause).into()));
            }
            AgentEvent::LoadsMpi if !std::mem::replace(&mut self.job.has_warned_of_mpi, true) => {
                self.printer.print_own(&[LOADS_MPI.into()]);
            }
            AgentEvent::AgentDied(reason) => {
                let error = agent_died(name, reason);
                self.abort(host);
                return Some(Event::HostLost(error));
            }
            AgentEvent::Finished { failure, survivors } => {
                self.agents.close(host);
                let stall =
                    self.on_agent_end(host, &survivors).and_then(|it| self.on_stall_finding(it));
                self.is_refused |= failure.is_some();
                let error = failure.map(|error| self.agents.with_host_name(host, error));
                return error.map(Event::HostLost).or(stall);
            }
            _ => {}
        }
        None
    }

    fn record_stretch(&mut self) {
        let Some((status, split)) = self.monitor.stretch.take() else { return };
        self.job.record.add_stretch(&status, split.mean());
        if let Some(straggler) = self.monitor.stragglers.observe(&split)
            && self.job.warned.insert(format!("straggler {}", straggler.instance))
        {
            self.printer
                .print_own(&[format!("podrun: note: lately, {straggler}; see `podrun status`")]);
        }
    }

    fn on_report(&mut self, report: Report) {
        let is_progress = matches!(
            report,
            Report::Saved { .. } | Report::SavedByFramework { .. } | Report::CannotResume
        );
        match report {
            Report::Saved { directory, step } => self.job.attempt.note_save(directory, step),
            Report::SavedByFramework { training, path } => {
                self.job.attempt.note_path(training, path.clone());
                self.job.record.report(Report::SavedByFramework { training, path });
            }
            Report::Exact => self.job.has_adapter = true,
            Report::CannotResume => self.job.cannot_resume = true,
            Report::Sharded => self.job.is_sharded = true,
            Report::Audit(report) => self.job.audit.note(report),
            Report::MemoryAdvice(text) => self.job.memory_advice = Some(text),
            Report::Failure(cause) => _ = self.reported_failure.get_or_insert(Error::new(cause)),
            Report::CanRegroup(can) => {
                self.recovery.can_regroup = can && !self.job.spec.resources.hosts.uses_mpi;
            }
            Report::Wish(instance, wish) => self.on_wish(instance, wish),
            Report::Obstacle(why) => self.recovery.obstacle = Some(why),
            Report::LastSave(outcome) => self.on_last_save(outcome),
            Report::FirstStep(step) => {
                self.job.recoveries.note_first_step(&self.job.record, step);
                switch::note_progress(self.job);
            }
            report => self.job.record.report(report),
        }
        if is_progress {
            progress::publish(self.job);
        }
    }

    fn on_exit(&mut self, host: usize, exit: Exit) -> Event {
        if self.terminal.is_lent_to(exit.instance) {
            self.terminal.take_back();
        }
        if exit.reason == ExitReason::Code(0) {
            self.monitor.stalls.note_exit(exit.instance);
        }
        self.count_exits(host, 1);
        self.job.record.exit(&exit, self.monitor.peak_memory_bytes(exit.instance));
        let [last_stdout, last_stderr] = OutputSource::both(exit.instance).map(|source| {
            self.printer.end_line(source);
            self.tails.remove(&source).unwrap_or_default().lines(source.stream)
        });
        let host = self.agents.name(host).into();
        Event::Exited(Box::new(ExitReport { exit, host, last_stdout, last_stderr }))
    }

    fn on_suspended(&mut self, host: usize, instance: Instance, group: Pid, signal: i32) {
        let wants_terminal = matches!(signal, libc::SIGTTIN | libc::SIGTTOU) && Terminal::exists();
        let got_ctrl_z = signal == libc::SIGTSTP && self.terminal.is_lent_to(instance);
        if wants_terminal && self.terminal.lend(instance, group) {
            self.agents.send(host, &AgentCommand::Signal(libc::SIGCONT));
        } else if wants_terminal || got_ctrl_z {
            // The terminal would have signalled our whole group, so the rest of a pipeline stops too.
            let _ = process::kill_current_process_group(Signal::TSTP);
        }
    }
}
