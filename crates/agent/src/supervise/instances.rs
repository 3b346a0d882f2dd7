//! The running instances, and the ways to end them: by a signal, after a save, or at once.

use std::collections::{HashMap, HashSet};
use std::io;
use std::time::Duration;

use podrun_layout::Instance;
use podrun_log::debug;
use podrun_process::{signals, subreaper};
use podrun_protocol::{AgentEvent, Link, Sample};
use rustix::process::{Pid, Signal, getpgid};

use super::orphans::Orphans;

/// How often we look whether a checkpoint that delays the end is written.
pub(super) const WRITER_POLL: Duration = Duration::from_millis(10);

pub(crate) struct Instances<'a> {
    link: &'a Link,
    pub running: HashMap<Pid, Instance>,
    pub rendezvous: podrun_rendezvous::Server,
    pub(super) orphans: Orphans,
    /// The signal that was not sent, because the instances were asked to save and stop.
    deferred_signal: Option<i32>,
    was_stopped: bool,
    /// Whether they have been asked to save and stop for a resize, which defers no signal.
    is_resizing: bool,
    /// Instances that are writing a checkpoint. Each is ended once it has finished this many saves.
    writers: HashMap<Pid, u32>,
    /// Whether the launcher may still have an instance replaced.
    may_replace: bool,
    /// The instances that it may yet replace, each with the process group that it has led.
    dead: HashMap<Instance, Pid>,
    /// The running instances that it has had killed.
    killed: HashSet<Instance>,
}

impl<'a> Instances<'a> {
    pub fn new(link: &'a Link, rendezvous: podrun_rendezvous::Server, may_replace: bool) -> Self {
        let (running, orphans, deferred_signal, writers, dead, killed) = Default::default();
        Self {
            link,
            running,
            rendezvous,
            orphans,
            deferred_signal,
            was_stopped: false,
            is_resizing: false,
            writers,
            may_replace,
            dead,
            killed,
        }
    }

    /// Whether any is running, or may be replaced.
    pub fn are_left(&self) -> bool {
        !self.running.is_empty() || (self.may_replace && !self.dead.is_empty())
    }

    /// After a failure that is no saved stop, the launcher's next word is awaited.
    pub fn remove(&mut self, pid: Pid, has_failed: bool) {
        let Some(instance) = self.running.remove(&pid) else { return };
        self.killed.remove(&instance);
        if has_failed && self.rendezvous.status(instance).is_none_or(|it| it.stopped_by.is_none()) {
            self.dead.insert(instance, pid);
        }
    }

    /// Kills what `instance` has left behind, such as its loader's workers, and frees its place.
    pub fn clear_place(&mut self, instance: Instance) {
        if let Some(group) = self.dead.remove(&instance) {
            let is_in_group = |child: &Pid| getpgid(Some(*child)) == Ok(group);
            let left = subreaper::children().into_iter().filter(is_in_group);
            left.for_each(|child| subreaper::signal(child, Signal::KILL));
        }
        self.rendezvous.reset(instance);
    }

    /// Answers the instances' requests to the rendezvous, and passes their reports on.
    pub fn serve_requests(&mut self) -> io::Result<()> {
        let mut reports = self.rendezvous.serve()?.into_iter();
        reports.try_for_each(|report| self.link.send(&AgentEvent::Report(report)))
    }

    /// Returns samples with what the agent knows itself. The sampler fills in the rest.
    pub fn begin_samples(&self) -> Vec<Sample> {
        let begin = |(pid, &instance): (&Pid, &Instance)| {
            let status = self.rendezvous.status(instance);
            Sample { instance, pid: pid.as_raw_pid(), status, ..Sample::default() }
        };
        let mut samples: Vec<_> = self.running.iter().map(begin).collect();
        samples.sort_by_key(|sample| sample.instance);
        samples
    }

    pub fn signal_all(&mut self, signal: i32) -> io::Result<()> {
        debug!("sending {} to the instances", signals::describe(signal));
        let signal = Signal::from_named_raw(signal);
        let signal = signal.ok_or_else(|| io::Error::other("the launcher sent no known signal"))?;
        self.may_replace &= signal != Signal::KILL;
        self.orphans.note_signal(signal, self.running.keys().copied());
        self.running.keys().for_each(|&pid| subreaper::signal(pid, signal));
        Ok(())
    }

    pub fn kill(&mut self, instance: Instance) {
        self.killed.insert(instance);
        let pids = self.running.iter().filter(|&(_, &one)| one == instance);
        pids.for_each(|(&pid, _)| subreaper::signal(pid, Signal::KILL));
    }

    /// Asks for a last step and a save if all instances can do that. Otherwise sends `signal`.
    pub fn stop(&mut self, signal: i32) -> io::Result<()> {
        self.may_replace = false;
        let are_all_killed = self.running.values().all(|one| self.killed.contains(one));
        // A second signal might cut a program's own saving short.
        if std::mem::replace(&mut self.was_stopped, true) || are_all_killed {
            return Ok(());
        } else if !self.request_stop(signal) {
            return self.signal_all(signal);
        }
        self.deferred_signal = Some(signal);
        self.link.send(&AgentEvent::Saving).and_then(|()| self.signal_all(libc::SIGCONT))
    }

    /// Asks for a last step and a save, and returns true, if all instances can do that.
    pub fn request_stop(&self, signal: i32) -> bool {
        let able: HashSet<_> = self.able_to_save().collect();
        let can_all = self.running.values().all(|it| able.contains(it) || self.killed.contains(it));
        if can_all {
            debug!("asking the instances to save and stop");
            able.iter().for_each(|&one| self.rendezvous.request_stop(one, signal));
        }
        can_all
    }

    pub fn say_if_able_to_save(&self) -> io::Result<()> {
        self.link.send(&AgentEvent::AbleToSave(self.able_to_save().count() == self.running.len()))
    }

    pub fn save_and_exit(&mut self) {
        self.is_resizing = true;
        self.request_stop(libc::SIGTERM);
    }

    /// Whether any instance has yet to finish its last step and its save.
    pub fn are_saving(&self) -> bool {
        let is_saving = |one| self.rendezvous.status(one).is_some_and(|it| it.stopped_by.is_none());
        self.able_to_save().any(is_saving)
    }

    fn able_to_save(&self) -> impl Iterator<Item = Instance> {
        let can_stop = |&one: &Instance| self.rendezvous.status(one).is_some_and(|it| it.can_stop);
        self.running.values().copied().filter(can_stop)
    }

    /// A program that has closed its checkpoints and runs on gets the signal after all.
    pub fn send_deferred_signal(&mut self) -> io::Result<()> {
        let is_saved = self.able_to_save().next().is_none();
        self.deferred_signal.take_if(|_| is_saved).map_or(Ok(()), |signal| self.signal_all(signal))
    }

    /// A launch script whose program has saved and exited must not start its next program.
    pub fn stop_scripts(&self) {
        if self.deferred_signal.is_none() && !self.is_resizing {
            return;
        }
        for (&pid, &instance) in &self.running {
            if let Some(status) = self.rendezvous.status(instance).filter(|status| status.has_left)
                && let Some(signal) =
                    self.deferred_signal.or(status.stopped_by).and_then(Signal::from_named_raw)
            {
                subreaper::signal(pid, signal);
            }
        }
    }

    /// Ends the instances of a failed job. Writing a checkpoint needs no peer, so that may finish.
    pub fn terminate(&mut self) -> io::Result<()> {
        self.may_replace = false;
        self.orphans.note_signal(Signal::TERM, self.running.keys().copied());
        let was_waiting = !self.writers.is_empty();
        for pid in self.running.keys().copied().collect::<Vec<_>>() {
            match self.saves(pid) {
                Some((begun, ended)) if ended < begun => _ = self.writers.insert(pid, begun),
                _ => self.end(pid),
            }
        }
        debug!("ending the instances, of which {} are writing a checkpoint", self.writers.len());
        let is_new = !was_waiting && !self.writers.is_empty();
        if is_new { self.link.send(&AgentEvent::AwaitingWrites) } else { Ok(()) }
    }

    /// Returns how soon [`end_finished_writers`](Self::end_finished_writers) must be called.
    pub fn poll_interval(&self) -> Option<Duration> {
        (!self.writers.is_empty()).then_some(WRITER_POLL)
    }

    pub fn end_finished_writers(&mut self) -> io::Result<()> {
        if self.writers.is_empty() {
            return Ok(());
        }
        let mut writers = std::mem::take(&mut self.writers);
        let has_finished =
            |&pid: &Pid, begun: &mut u32| self.saves(pid).is_none_or(|(_, ended)| ended >= *begun);
        writers.extract_if(has_finished).for_each(|(pid, _)| self.end(pid));
        self.writers = writers;
        if self.writers.is_empty() { self.link.send(&AgentEvent::WritesEnded) } else { Ok(()) }
    }

    /// Returns how many saves the instance's program has begun and ended, while that program runs.
    fn saves(&self, pid: Pid) -> Option<(u32, u32)> {
        let status = self.rendezvous.status(*self.running.get(&pid)?)?;
        (!status.has_left).then_some((status.saves_begun, status.saves_ended))
    }

    fn end(&self, pid: Pid) {
        let Some(&instance) = self.running.get(&pid) else { return };
        // A program that can save would take SIGTERM for a request to make one more step.
        if self.rendezvous.status(instance).is_some_and(|status| status.can_stop) {
            self.rendezvous.kill(instance);
        }
        subreaper::signal(pid, Signal::TERM);
    }
}
