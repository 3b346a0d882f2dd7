//! The agent's event loop, while its instances run.

pub(crate) mod instances;
mod orphans;
pub(crate) mod pipes;
mod profile;
pub(crate) mod reap;

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::thread;
use std::time::{Duration, Instant};

use podrun_layout::Instance;
use podrun_log::debug;
use podrun_net::message;
use podrun_process::signals::Signals;
use podrun_process::{ExitReason, readable};
use podrun_protocol::{
    AgentCommand, AgentEvent, Exit, Link, OomKill, OutputSource, ProfileCommand, SamplePurpose,
};
use podrun_rendezvous::AttemptInfo;
use rustix::process::Pid;

use self::instances::{Instances, WRITER_POLL};
use self::pipes::Pipes;
use self::profile::Recording;
use self::reap::Reaped;
use crate::mpi::OpenMpi;
use crate::mpi::detection::MpiDetector;
use crate::sampler::Sampler;
use crate::setup::reachability::Peers;
use crate::spawn::cgroups::{MemoryCgroups, OomCounter};
use crate::spawn::starter::Starter;

pub(crate) struct Agent<'a> {
    pub commands: &'a UnixStream,
    pub link: &'a Link,
    pub signals: Signals,
    pub instances: Instances<'a>,
    pub pipes: Pipes,
    pub cgroups: Option<MemoryCgroups>,
    pub oom_counter: OomCounter,
    /// `None` until the instances have started.
    pub sampler: Option<Sampler>,
    /// `None` once the launcher has stopped it, or if the instances are not MPI ranks.
    pub mpi: Option<OpenMpi>,
    /// `None` once it has seen MPI.
    pub mpi_detector: Option<MpiDetector>,
    pub peers: Peers,
    pub starter: Starter,
    /// Whether the watchdog has said that the launcher is gone.
    pub is_alone: bool,
    pub recording: Option<Recording>,
}

impl Agent<'_> {
    /// Returns when the instances and their orphans have ended.
    pub fn supervise(&mut self) -> io::Result<()> {
        // Other hosts' ranks would not survive the end of our part of Open MPI.
        while self.instances.are_left() || self.mpi.is_some() {
            self.handle_events(self.instances.poll_interval())?;
            self.instances.end_finished_writers()?;
        }
        self.end_recording(true)?;
        let last_exit = Instant::now();
        while let Some(timeout) = self.instances.orphans.terminate(last_exit) {
            self.handle_events(Some(timeout))?;
        }
        self.pipes.sources().into_iter().try_for_each(|source| self.drain(source))
    }

    /// Lets the instances make a last step and save it, once the launcher is gone.
    pub fn save_without_launcher(&mut self) {
        let start = Instant::now();
        if !self.instances.request_stop(libc::SIGHUP) {
            return;
        }
        let _ = self.instances.signal_all(libc::SIGCONT);
        while self.instances.are_saving() && start.elapsed() < self.starter.assignment.time_to_save
        {
            thread::sleep(WRITER_POLL);
            let _ = self.instances.rendezvous.serve();
            self.instances.rendezvous.refuse_wishes();
            // A full pipe would block its instance.
            self.pipes.sources().into_iter().for_each(|source| drop(self.pipes.read_all(source)));
            for Reaped { pid, status, .. } in std::iter::from_fn(|| reap::next(None)) {
                let has_ended = status.stopped_signal().is_none();
                if let Some(&instance) = self.instances.running.get(&pid).filter(|_| has_ended) {
                    self.instances.rendezvous.ended(instance);
                    self.instances.remove(pid, false);
                }
            }
        }
    }

    fn replace(&mut self, instance: Instance, attempt: AttemptInfo) -> io::Result<()> {
        self.instances.clear_place(instance);
        let assignment = &mut self.starter.assignment;
        assignment.attempt = attempt;
        let planned = assignment.host.instances.iter().find(|one| one.instance == instance);
        let planned = planned.cloned().ok_or(io::ErrorKind::NotFound)?;
        let started = self.start_instance(&planned)?.and(self.await_execs()?);
        started.map_err(|error| io::Error::other(error.cause))
    }

    fn handle_events(&mut self, timeout: Option<Duration>) -> io::Result<()> {
        let rendezvous = self.instances.rendezvous.as_fd();
        let watched = [self.commands.as_fd(), self.signals.as_fd(), rendezvous, self.pipes.as_fd()];
        let [command, signal, request, output] = readable(watched, timeout)?;
        if signal {
            match self.signals.next()? {
                (libc::SIGCHLD, first) => self.reap(first)?,
                (other, _) => self.link.send(&AgentEvent::Signalled(other))?,
            }
        }
        if command {
            self.handle_command(message::receive(self.commands)?)?;
        }
        if request {
            self.instances.serve_requests()?;
            self.is_alone.then(|| self.instances.rendezvous.refuse_wishes());
            self.instances.stop_scripts();
        }
        if output {
            for (source, chunk) in self.pipes.read_ready()? {
                self.link.send(&AgentEvent::Output(source, chunk))?;
            }
        }
        Ok(())
    }

    fn handle_command(&mut self, command: AgentCommand) -> io::Result<()> {
        match command {
            AgentCommand::Resume(source) => self.pipes.resume(source),
            AgentCommand::DebuggerInput(instance, bytes) => {
                self.starter.debuggers.iter().for_each(|all| all.send(instance, &bytes));
                Ok(())
            }
            AgentCommand::StopMpi => {
                let output = self.mpi.take().map(|mpi| mpi.output());
                self.link.send(&AgentEvent::MpiOutput(output.unwrap_or_default()))
            }
            AgentCommand::CheckReachability => self.peers.check(self.link.clone()),
            AgentCommand::Stop(signal) => self.instances.stop(signal),
            AgentCommand::AskIfAbleToSave => self.instances.say_if_able_to_save(),
            AgentCommand::SaveAndExit => {
                self.instances.save_and_exit();
                Ok(())
            }
            AgentCommand::StopAlone => {
                self.is_alone = true;
                self.instances.rendezvous.refuse_wishes();
                self.pipes.stop_pausing()?;
                self.instances.stop(libc::SIGTERM)
            }
            AgentCommand::Signal(signal) => self.instances.signal_all(signal),
            AgentCommand::Terminate => self.instances.terminate(),
            AgentCommand::Kill(instance) => {
                self.instances.kill(instance);
                Ok(())
            }
            AgentCommand::Regroup(group) => self.instances.rendezvous.form(*group),
            AgentCommand::RefuseWishes => {
                self.instances.rendezvous.refuse_wishes();
                Ok(())
            }
            AgentCommand::Tell(news) => {
                self.instances.rendezvous.tell(news);
                Ok(())
            }
            AgentCommand::Replace(instance, attempt) => self.replace(instance, attempt),
            AgentCommand::Profile(ProfileCommand::Begin) => {
                let Instances { running, rendezvous, .. } = &self.instances;
                let instances = running.values().copied().collect();
                self.recording = Some(Recording::begin(instances, rendezvous, self.link)?);
                Ok(())
            }
            AgentCommand::Profile(ProfileCommand::Collect(steps, timeout)) => {
                self.recording.iter_mut().for_each(|it| it.aim_at(steps.clone(), timeout));
                Ok(())
            }
            AgentCommand::Ping => {
                self.end_recording(false)?;
                self.detect_mpi()?;
                self.instances.send_deferred_signal()?;
                self.link.send(&AgentEvent::Alive)
            }
            AgentCommand::Sample { purpose, with_stacks } => {
                (purpose == SamplePurpose::StallCheck).then(|| self.oom_counter.mark());
                if let Some(sampler) = &self.sampler {
                    sampler.sample(purpose, with_stacks, self.instances.begin_samples());
                }
                Ok(())
            }
            _ => Err(io::Error::other("the launcher sent a command out of turn")),
        }
    }

    fn end_recording(&mut self, at_once: bool) -> io::Result<()> {
        let rendezvous = &self.instances.rendezvous;
        let over = self.recording.take_if(|recording| at_once || recording.is_over(rendezvous));
        over.map_or(Ok(()), |recording| recording.end(rendezvous, self.link))
    }

    fn detect_mpi(&mut self) -> io::Result<()> {
        let has_seen = self.mpi_detector.take_if(|detector| detector.has_seen_mpi());
        has_seen.map_or(Ok(()), |_| self.link.send(&AgentEvent::LoadsMpi))
    }

    /// The kernel lists dead children by age, so `first`, which SIGCHLD names, is reaped before them.
    fn reap(&mut self, first: Option<Pid>) -> io::Result<()> {
        let first = first.and_then(|pid| reap::next(Some(pid)));
        let rest = std::iter::from_fn(|| reap::next(None));
        first.into_iter().chain(rest).try_for_each(|reaped| self.report(&reaped))
    }

    fn report(&mut self, reaped: &Reaped) -> io::Result<()> {
        let &Reaped { pid, status, cpu, peak_memory_bytes } = reaped;
        let reason = ExitReason::from(status);
        let instance = match (self.instances.running.get(&pid), status.stopped_signal()) {
            (Some(&instance), None) => instance,
            (Some(&instance), Some(signal)) => {
                let group = pid.as_raw_pid();
                return self.link.send(&AgentEvent::Suspended { instance, group, signal });
            }
            (None, Some(_)) => return Ok(()),
            (None, None) => {
                let failure = self.mpi.as_ref().and_then(|mpi| mpi.failure_of(pid, reason));
                return failure
                    .map_or(Ok(()), |error| self.link.send(&AgentEvent::MpiFailed(error)));
            }
        };
        debug!("instance {instance}, process {pid}, {reason}");
        self.mpi.iter_mut().filter(|_| status.success()).for_each(|mpi| mpi.release(instance));
        self.detect_mpi()?;
        self.instances.remove(pid, !status.success());
        self.sampler.iter().for_each(|sampler| sampler.forget(instance));
        let lost_peer = self.instances.rendezvous.ended(instance).and_then(|failure| {
            Some((failure.culprit.filter(|&peer| peer != instance)?, failure.message))
        });
        self.instances.serve_requests()?;
        OutputSource::both(instance).into_iter().try_for_each(|source| self.drain(source))?;
        let oom_kill = match &self.cgroups {
            Some(all) => all.has_killed(instance).then_some(OomKill::AtLimit(all.limit_bytes)),
            None => (!status.success() && self.oom_counter.has_risen()).then_some(OomKill::OnHost),
        };
        let status = self.instances.rendezvous.status(instance);
        let exit = Exit { instance, reason, lost_peer, status, cpu, peak_memory_bytes, oom_kill };
        self.link.send(&AgentEvent::Exited(Box::new(exit)))
    }

    fn drain(&mut self, source: OutputSource) -> io::Result<()> {
        let mut chunks = self.pipes.read_all(source).into_iter();
        chunks.try_for_each(|chunk| self.link.send(&AgentEvent::Output(source, chunk)))
    }
}
