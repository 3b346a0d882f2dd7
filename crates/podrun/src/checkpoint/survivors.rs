//! Checkpoints after a death: those who are left take the directory over, and save.

use std::path::Path;

use podrun_collective::{Error, Op, Result};
use podrun_rendezvous::{AttemptInfo, Report, Wish};

use super::agreement::fail_together;
use super::sites::Sites;
use super::writer::Writer;
use super::{CheckpointOptions, Checkpoints, State, key, resolve_directory};
use crate::Job;
use crate::job::regroup;

impl Checkpoints {
    /// If `error` is [`Error::PeerLost`], saves the last whole step with the instances that are
    /// left. It returns `error`, with which the program should end.
    ///
    /// Call it where a collective has failed, if `state` is still that of the last
    /// [`after_step`](Self::after_step). So it is until [`Step::finish`](crate::Step::finish) has
    /// returned.
    pub fn save_after<E: From<Error>>(
        &mut self,
        error: Error,
        state: impl FnOnce() -> Result<State, E>,
    ) -> E {
        let (Error::PeerLost { .. }, 1..) = (&error, self.step - self.first_step) else {
            return error.into();
        };
        if self.join_survivors(self.step, &error.to_string(), "it is a Rust program") {
            let saved = self.write(false, state).and_then(|()| Ok(self.flush()?));
            let outcome = saved.map(|()| self.step).map_err(|_| "their save failed".into());
            podrun_collective::report(&self.job, Report::LastSave(outcome));
        }
        error.into()
    }

    /// Moves to the group that is to save, if the launcher forms one.
    pub(super) fn join_survivors(&mut self, position: u64, error: &str, obstacle: &str) -> bool {
        let (error, obstacle) = (Report::cut(error), Some(obstacle.into()));
        let answer = regroup(&self.job, Wish::Recover { position, error, obstacle });
        let Ok(Some((survivors, _))) = answer else { return false };
        self.move_to(&survivors);
        self.stop_signal = 0;
        true
    }

    /// For adapters: the checkpoints of a replacement, which has its state from a peer.
    #[doc(hidden)]
    pub fn of_replacement(
        job: &Job,
        directory: &Path,
        options: &CheckpointOptions,
        step: u64,
    ) -> Result<Self> {
        Ok(Self::at(step, job, resolve_directory(directory)?, options))
    }

    /// For adapters: makes all later calls in the new group `job`.
    #[doc(hidden)]
    pub fn move_to(&mut self, job: &Job) {
        (self.job, self.has_regrouped, self.has_stepped) = (job.share(), true, false);
    }

    pub(super) fn offer_to_regroup(&mut self) {
        if !std::mem::replace(&mut self.offers_to_regroup, true) {
            self.report_once(Report::CanRegroup(true));
        }
    }

    /// A new group takes the directory only here, so that training need not wait for a write.
    pub(super) fn take_writer(&mut self) -> Result<Writer> {
        let written = match self.writer.take() {
            Some(writer) if !self.has_regrouped => return Ok(writer),
            old => old.map_or(Ok(()), |mut writer| writer.wait()),
        };
        // All have given up their folders once this returns.
        let job = &self.job;
        fail_together(job, written)?;
        let mut serial = [self.serial];
        job.all_reduce(&mut serial, Op::Max)?;
        let mut attempt = AttemptInfo::of_this_process().map_err(Error::Setup)?;
        attempt.generation = job.generation.unwrap_or(attempt.generation);
        let (sites, mut held) = Sites::open(job, attempt, &self.directory, &self.options)?;
        let mut folder = held.pop();
        fail_together(job, folder.as_mut().map_or(Ok(()), |folder| sites.adopt(folder)))?;
        let (fingerprint, key) = (self.options.fingerprint(job), key(job, &self.directory)?);
        ([self.serial], self.has_regrouped) = (serial, false);
        Ok(Writer::new(job, sites, (held, folder), fingerprint, key))
    }
}
