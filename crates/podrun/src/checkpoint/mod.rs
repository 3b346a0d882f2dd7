//! Saves training in the background, resumes it on any layout, and agrees on a last step.

mod agreement;
mod backup;
mod contents;
mod deletion;
mod export;
mod files;
mod folder;
mod format;
mod listing;
mod lock;
mod marker;
mod options;
mod part;
mod peer_copy;
mod resume;
mod saved;
mod search;
mod sharded;
mod signals;
mod sites;
mod snapshot;
mod state;
mod survivors;
mod values;
mod verification;
mod volumes;
mod writer;

use std::path::{Path, PathBuf};
use std::time::Instant;
use std::{env, fmt};

use podrun_collective::{Error, Op, Result, counters};
use podrun_layout::{Instance, variables};
use podrun_log::debug;
use podrun_rendezvous::{AttemptInfo, Phase, Report};

use self::agreement::broadcast;
pub use self::export::export;
use self::format::Lineage;
pub use self::options::{CheckpointOptions, Every};
use self::part::Part;
use self::peer_copy::PeerCopies;
pub use self::saved::Saved;
use self::search::Search;
use self::signals::SignalHandler;
use self::sites::Sites;
pub use self::snapshot::{Form, Snapshot};
pub use self::state::State;
pub use self::volumes::check_outlasts_pod;
use self::writer::{SaveGuard, Writer};
use crate::Job;

/// A job's checkpoints in one directory. All its calls are collective.
///
/// While it lives, Ctrl-C, SIGTERM, SIGUSR1 and the launcher's time limit do not end the process:
/// the next [`after_step`](Self::after_step) saves, and returns [`Error::Stopped`] on all
/// instances.
pub struct Checkpoints {
    job: Job,
    step: u64,
    first_step: u64,
    /// The serial number of the last save.
    serial: u64,
    last_save: Instant,
    /// All instances have agreed that a save is due, and it has not begun.
    is_due: bool,
    /// The signal for which all have agreed to stop, or 0.
    stop_signal: i32,
    directory: PathBuf,
    options: CheckpointOptions,
    /// `None` in a replacement, until its first save.
    writer: Option<Writer>,
    /// Whether `writer` is of an earlier group than `job`.
    has_regrouped: bool,
    /// Whether the launcher has been told of a step since the start, or since a death.
    has_stepped: bool,
    /// Whether it has told the launcher that survivors will save.
    offers_to_regroup: bool,
    is_sharded: bool,
    peer_copies: Option<PeerCopies>,
    signals: Option<SignalHandler>,
}

impl Checkpoints {
    /// Takes `directory` for this job, and returns the newest whole state in it, if it has any.
    pub fn open(
        job: &Job,
        directory: impl AsRef<Path>,
        options: CheckpointOptions,
    ) -> Result<(Self, Option<State>)> {
        let (checkpoints, saved) = Self::open_saved(job, directory.as_ref(), &options)?;
        Ok((checkpoints, saved.map(|saved| saved.into_state(directory.as_ref())).transpose()?))
    }

    /// For adapters: [`open`](Self::open), where tensors are read by collective calls.
    #[doc(hidden)]
    pub fn open_saved(
        job: &Job,
        directory: &Path,
        options: &CheckpointOptions,
    ) -> Result<(Self, Option<Saved>)> {
        if options.keep == 0 || !options.every.is_valid() {
            let why = "checkpoints must be kept, and saved, in numbers of at least 1";
            return Err(Error::InvalidArgument(why.into()));
        }
        let directory = resolve_directory(directory)?;
        check_outlasts_pod(&directory)?;
        let is_another =
            |other: &&Path| !resolve_directory(other).is_ok_and(|other| other == directory);
        let start_from = options.start_from.as_deref().filter(is_another);
        let attempt = AttemptInfo::of_this_process().map_err(Error::Setup)?;
        let key = key(job, &directory)?;

        let known_step = attempt.saved_steps.get(&key).copied();
        let (mut sites, mut held) = Sites::open(job, attempt, &directory, options)?;
        let (mut folder, fingerprint) = (held.pop(), options.fingerprint(job));
        let saved = resume::resume(job, (&mut sites, folder.as_mut()), start_from, known_step)?;
        let mut is_due = false;
        if let Some(saved) = &saved {
            resume::compare(saved, &fingerprint);
            is_due = resume::copy_where_missing(saved, folder.as_mut())?;
            if let Some(folder) = folder.as_ref().filter(|folder| folder.has(&saved.manifest)) {
                writer::report_saved(job, folder, key, saved.step());
            }
        }
        let step = saved.as_ref().map_or(0, Saved::step);
        let mut checkpoints = Self::at(step, job, directory, options);
        checkpoints.serial = saved.as_ref().map_or(0, |saved| saved.manifest.role.serial);
        checkpoints.is_due = is_due;
        checkpoints.writer = Some(Writer::new(job, sites, (held, folder), fingerprint, key));
        Ok((checkpoints, saved))
    }

    fn at(step: u64, job: &Job, directory: PathBuf, options: &CheckpointOptions) -> Self {
        counters(job).set_step(step, 0);
        counters(job).set_stopped_by(0);
        counters(job).set_can_stop(true);
        Self {
            job: job.share(),
            step,
            first_step: step,
            serial: 0,
            last_save: Instant::now(),
            is_due: false,
            stop_signal: 0,
            directory,
            options: options.clone(),
            writer: None,
            has_regrouped: false,
            has_stepped: false,
            offers_to_regroup: false,
            is_sharded: false,
            peer_copies: None,
            signals: options.catches_signals.then(SignalHandler::new).flatten(),
        }
    }

    /// The steps that have been made, those before a resume included.
    pub fn step(&self) -> u64 {
        self.step
    }

    /// Counts a step. If a save is due, the instances that write call `state`, and go on while it
    /// is written. A save that has failed is an error here, on all instances.
    ///
    /// If another instance has died, this step is saved before that error is returned.
    #[track_caller]
    pub fn after_step<E: From<Error>>(
        &mut self,
        state: impl FnOnce() -> Result<State, E>,
    ) -> Result<(), E> {
        self.offer_to_regroup();
        match self.count_step(&mut []) {
            Ok(true) => self.write(false, state),
            Ok(false) => Ok(()),
            Err(error) => {
                self.step += 1;
                Err(self.save_after(error, state))
            }
        }
    }

    /// For adapters: the first half of [`after_step`](Self::after_step). Returns whether a save is
    /// wanted, which stays so until one begins that is not temporary. It also replaces `more` with
    /// the greatest of all instances, which saves the caller a collective call.
    #[doc(hidden)]
    #[track_caller]
    pub fn count_step(&mut self, more: &mut [i64]) -> Result<bool> {
        let step = self.step + 1;
        counters(&self.job).enter(Phase::Other);
        counters(&self.job).set_step(step, step - self.first_step);
        self.vote(self.options.every.is_due(step, self.last_save.elapsed()), more)?;
        self.step = step;
        if !std::mem::replace(&mut self.has_stepped, true) {
            self.report_once(Report::FirstStep(step));
        }
        Ok(self.is_due || self.is_stopping())
    }

    /// For adapters: whether the count of steps, and not the time, makes the next step save.
    #[doc(hidden)]
    pub fn is_due_next(&self) -> bool {
        self.options.every.is_due(self.step + 1, std::time::Duration::ZERO)
    }

    /// For adapters: whether all have agreed to stop after the next write. No collective call.
    #[doc(hidden)]
    pub fn is_stopping(&self) -> bool {
        self.stop_signal != 0
    }

    /// For adapters: whether every instance is to give its part of the state at the next saves.
    #[doc(hidden)]
    pub fn set_sharded(&mut self, is_sharded: bool) {
        self.is_sharded = is_sharded;
    }

    /// For adapters: the second half of [`after_step`](Self::after_step). A temporary checkpoint
    /// does not count towards `keep`, and is removed once a later one is whole. It is not the save
    /// that is due, so that one and an agreed stop are still to come.
    #[doc(hidden)]
    #[track_caller]
    pub fn write<E: From<Error>>(
        &mut self,
        is_temporary: bool,
        state: impl FnOnce() -> Result<State, E>,
    ) -> Result<(), E> {
        let is_sharded = self.is_sharded;
        let mut writer = self.take_writer()?;
        let before = counters(&self.job).enter(Phase::Saving);
        let written = self.write_by(&mut writer, (is_temporary, is_sharded), state);
        counters(&self.job).enter(before);
        self.writer = Some(writer);
        written
    }

    #[track_caller]
    fn write_by<E: From<Error>>(
        &mut self,
        writer: &mut Writer,
        (is_temporary, is_sharded): (bool, bool),
        state: impl FnOnce() -> Result<State, E>,
    ) -> Result<(), E> {
        // This comes before the collective. Otherwise a peer could pass that and die before the
        // agent knows that this instance is saving.
        let guard = (writer.has_copy || is_sharded).then(|| SaveGuard::begin(&self.job));
        // The state is complete, so it is written even if a peer has died since the vote.
        let flushed = match writer.flush() {
            Err(error) if is_sharded || matches!(error, Error::Checkpoint(_)) => {
                return Err(error.into());
            }
            other => other,
        };
        if !is_temporary {
            (self.is_due, self.last_save) = (false, Instant::now());
        }
        let role = self.next_role(is_temporary);
        match guard {
            Some(guard) if is_sharded => {
                let state = state()?;
                // The copies must never be older than what is on the disk.
                if self.peer_copies.is_some() {
                    self.copy_to_peer(state.clone())?;
                }
                let State { tensors, tied, values } = state;
                let part = Part { instance: self.job.instance().0, tensors, tied };
                writer.start_sharded(guard, (self.step, role), vec![part], values)?;
            }
            Some(guard) => writer.start(guard, self.step, role, state()?),
            None => {}
        }
        flushed?;
        if is_temporary || !self.is_stopping() {
            return Ok(());
        }
        let signal = std::mem::take(&mut self.stop_signal);
        debug!("stopping after step {} for signal {signal}", self.step);
        writer.flush()?;
        counters(&self.job).request_stop(0);
        counters(&self.job).set_stopped_by(signal);
        // The barrier ensures that the agent finds every instance marked, whichever exits first.
        self.job.barrier()?;
        Err(podrun_collective::stopped(self.step, signal).into())
    }

    fn next_role(&mut self, is_temporary: bool) -> Lineage {
        self.serial += 1;
        Lineage { serial: self.serial, is_temporary, ..Lineage::default() }
    }

    /// Saves now, and returns once that is on the disk. Call it at the end of training.
    #[track_caller]
    pub fn save<E: From<Error>>(
        &mut self,
        state: impl FnOnce() -> Result<State, E>,
    ) -> Result<(), E> {
        self.vote(true, &mut [])?;
        self.write(false, state)?;
        Ok(self.flush()?)
    }

    /// For adapters: waits for all instances' last writes.
    #[doc(hidden)]
    pub fn flush(&mut self) -> Result<()> {
        let writer = self.take_writer()?;
        self.writer.insert(writer).flush()
    }

    /// Waits for this instance's last write, and says whether it failed. No collective call.
    pub fn wait(&mut self) -> Result<()> {
        self.writer.as_mut().map_or(Ok(()), Writer::wait).map_err(Error::Checkpoint)
    }

    #[track_caller]
    fn vote(&mut self, is_due: bool, more: &mut [i64]) -> Result<()> {
        let has_failed = self.writer.as_mut().is_some_and(Writer::has_failed);
        let caught = self.signals.as_ref().map_or(0, SignalHandler::take);
        let signal = caught.max(counters(&self.job).stop_request());
        let mut votes = [&[signal.into(), is_due.into(), has_failed.into()], &*more].concat();
        self.job.all_reduce(&mut votes, Op::Max)?;
        let (signal, is_due, has_failed) = (votes[0] as i32, votes[1], votes[2]);
        more.copy_from_slice(&votes[3..]);
        self.is_due |= is_due != 0;
        self.stop_signal = self.stop_signal.max(signal);
        if has_failed == 0 { Ok(()) } else { self.flush() }
    }

    fn report_once(&self, report: Report) {
        if self.job.instance() == Instance(0) {
            podrun_collective::report(&self.job, report);
        }
    }
}

/// The steps that any instance sees in `directory`, in ascending order. A collective call.
pub fn saved_steps(job: &Job, directory: &Path) -> Result<Vec<u64>> {
    Ok(Search::new(job, &for_reading(directory)?, true)?.steps())
}

/// The checkpoint of `step`, or the newest whole one, without taking `directory`, which may also
/// be one step's folder. A collective call.
pub fn load(job: &Job, directory: &Path, step: Option<u64>) -> Result<Option<Saved>> {
    Ok(Search::new(job, &for_reading(directory)?, true)?.require_directory()?.find(step)?.saved)
}

impl fmt::Debug for Checkpoints {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Checkpoints").finish_non_exhaustive()
    }
}

impl Drop for Checkpoints {
    fn drop(&mut self) {
        if let Err(error) = self.wait() {
            // Nothing can be returned here, so the launcher fails the job once it has ended.
            eprintln!("podrun: error: {error}");
            podrun_collective::report(&self.job, Report::failure(&error.to_string()));
        }
        counters(&self.job).set_can_stop(false);
        if self.offers_to_regroup && !podrun_collective::has_failed(&self.job) {
            self.report_once(Report::CanRegroup(false));
        }
    }
}

/// The hash by which the launcher knows the directory. A collective call.
fn key(job: &Job, directory: &Path) -> Result<u64> {
    let digest = blake3::hash(directory.as_os_str().as_encoded_bytes());
    let own: u64 = bytemuck::pod_read_unaligned(&digest.as_bytes()[..size_of::<u64>()]);
    broadcast(job, (job.instance() == Instance(0)).then_some(own), Instance(0))
}

/// Makes `directory` absolute, since the program may change its working directory. Under `podrun
/// verify` it is redirected to a scratch directory.
fn resolve_directory(directory: &Path) -> Result<PathBuf> {
    let given = std::path::absolute(directory).map_err(|error| {
        Error::InvalidArgument(format!("{directory:?} is no directory for checkpoints: {error}"))
    })?;
    Ok(match env::var_os(variables::CHECKPOINT_DIR).filter(|root| !root.is_empty()) {
        Some(root) if !given.starts_with(&root) => {
            let digest = blake3::hash(given.as_os_str().as_encoded_bytes());
            Path::new(&root).join(&digest.to_hex()[..16])
        }
        _ => given,
    })
}

/// The directory to read. Under `podrun verify` a program still reads what other runs saved.
fn for_reading(directory: &Path) -> Result<PathBuf> {
    Ok(Some(resolve_directory(directory)?)
        .filter(|moved| moved.exists())
        .unwrap_or(directory.into()))
}
