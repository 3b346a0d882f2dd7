//! Saves training in the background, resumes it on any layout, and agrees on a last step.

mod folder;
mod format;
mod options;
mod resume;
mod signals;
mod state;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::thread::{self, JoinHandle};
use std::time::Instant;
use std::{env, fmt, io};

use podrun_collective::{Error, Op, Result, gauges};
use podrun_layout::{Instance, variables};

use self::folder::Folder;
pub use self::options::{CheckpointOptions, Every};
use self::signals::Catcher;
pub use self::state::{State, Tensor, tensors_of};
use crate::Job;

/// The folder of an instance's copy is this and its number, as in PopRun's programs.
const COPY_PREFIX: &str = "rank";

/// A job's checkpoints in one directory. All its calls are collective.
///
/// While it lives, Ctrl-C, SIGTERM, SIGUSR1 and the launcher's time limit do not end the process:
/// the next [`after_step`](Self::after_step) saves, and returns [`Error::Stopped`] on all
/// instances.
pub struct Checkpoints {
    job: Job,
    every: Every,
    step: u64,
    first_step: u64,
    last_save: Instant,
    /// `None` on an instance that does not write.
    folder: Option<Folder>,
    writing: Option<JoinHandle<(Folder, io::Result<()>)>>,
    failure: Option<String>,
    catcher: Option<Catcher>,
    _locks: Vec<File>,
}

impl Checkpoints {
    /// Takes `directory` for this job, and returns the newest whole state in it, if it has any.
    pub fn open(
        job: &Job,
        directory: impl AsRef<Path>,
        options: CheckpointOptions,
    ) -> Result<(Self, Option<State>)> {
        if options.keep == 0 || !options.every.is_valid() {
            let why = "checkpoints must be kept, and saved, in numbers of at least 1";
            return Err(Error::InvalidArgument(why.into()));
        }
        let start_from = options.start_from.as_deref().filter(|&other| other != directory.as_ref());
        let directory = located(directory.as_ref())?;
        let is_first = job.instance() == Instance(0);
        let (copy, locks) = claim(job, &directory, options.is_on_all_instances)?;
        let fingerprint = options.fingerprint(job);
        let found = resume::resume(job, &directory, start_from, &fingerprint)?;
        let folder = copy.or(is_first.then_some(directory)).map(|path| {
            let here = found.damaged.iter().filter(|(_, damaged)| damaged.parent() == Some(&path));
            let damaged = here.map(|&(step, _)| step).collect();
            Folder { path, keep: options.keep, fingerprint, damaged }
        });
        let (step, state) = found.whole.map_or((0, None), |one| (one.step, Some(one.state)));
        let mut checkpoints = Self {
            job: job.share(),
            every: options.every,
            step,
            first_step: step,
            last_save: Instant::now(),
            folder,
            writing: None,
            failure: None,
            catcher: options.catches_signals.then(Catcher::new).flatten(),
            _locks: locks,
        };
        // After the loss of a host, the only copy must not stay the only one until the next save.
        let lacks_it =
            |folder: &Folder| folder::list(&folder.path).iter().all(|(saved, _)| *saved != step);
        if let Some(state) =
            state.as_ref().filter(|_| checkpoints.folder.as_ref().is_some_and(lacks_it))
        {
            checkpoints.start_writer(|| Ok::<_, Error>(state.clone()))?;
        }
        gauges(job).set_step(step, 0);
        gauges(job).set_stopped_by(0);
        gauges(job).set_can_stop(true);
        Ok((checkpoints, state))
    }

    /// The steps that have been made, those before a resume included.
    pub fn step(&self) -> u64 {
        self.step
    }

    /// Counts a step. If a save is due, the instances that write call `state`, and go on while it
    /// is written. A save that has failed is an error here, on all instances.
    #[track_caller]
    pub fn after_step<E: From<Error>>(
        &mut self,
        state: impl FnOnce() -> Result<State, E>,
    ) -> Result<(), E> {
        after_prepared_step(self, || Ok(()), state)
    }

    /// Saves now, and returns once that is on the disk. Call it at the end of training.
    #[track_caller]
    pub fn save<E: From<Error>>(
        &mut self,
        state: impl FnOnce() -> Result<State, E>,
    ) -> Result<(), E> {
        self.agree(true, || Ok(()), state)?;
        Ok(self.flush()?)
    }

    /// Waits for this instance's last write, and says whether it failed. No collective call.
    pub fn wait(&mut self) -> Result<()> {
        self.join_writer();
        self.failure.take().map(Error::Checkpoint).map_or(Ok(()), Err)
    }

    #[track_caller]
    fn agree<E: From<Error>>(
        &mut self,
        is_due: bool,
        prepare: impl FnOnce() -> Result<(), E>,
        state: impl FnOnce() -> Result<State, E>,
    ) -> Result<(), E> {
        if is_due || self.writing.as_ref().is_some_and(JoinHandle::is_finished) {
            self.join_writer();
        }
        let caught = self.catcher.as_ref().map_or(0, Catcher::take);
        let signal = caught.max(gauges(&self.job).stop_request());
        let mut votes = [signal, is_due.into(), self.failure.is_some().into()];
        self.job.all_reduce(&mut votes, Op::Max)?;
        let [signal, is_due, has_failed] = votes;
        if has_failed != 0 {
            self.flush()?;
        }
        if is_due != 0 || signal != 0 {
            prepare()?;
            self.start_writer(state)?;
        }
        if signal == 0 {
            return Ok(());
        }
        self.flush()?;
        gauges(&self.job).request_stop(0);
        gauges(&self.job).set_stopped_by(signal);
        // So that the agent finds every instance marked, whichever exits first.
        self.job.barrier()?;
        Err(podrun_collective::stopped(self.step, signal).into())
    }

    fn start_writer<E: From<Error>>(
        &mut self,
        state: impl FnOnce() -> Result<State, E>,
    ) -> Result<(), E> {
        self.join_writer();
        self.last_save = Instant::now();
        let Some(mut folder) = self.folder.clone() else { return Ok(()) };
        let (step, state) = (self.step, state()?);
        let write = move || {
            let saved = folder.save(step, state).map_err(|error| {
                io::Error::other(format!("step {step} in {}: {error}", folder.path.display()))
            });
            (folder, saved)
        };
        match thread::Builder::new().name("checkpoint".into()).spawn(write) {
            Ok(writing) => self.writing = Some(writing),
            Err(error) => self.fail(&error),
        }
        Ok(())
    }

    fn join_writer(&mut self) {
        match self.writing.take().map(JoinHandle::join) {
            Some(Ok((folder, Ok(())))) => self.folder = Some(folder),
            Some(Ok((_, Err(error)))) => self.fail(&error),
            Some(Err(_)) => self.fail(&io::Error::other("its thread panicked")),
            None => {}
        }
    }

    fn fail(&mut self, error: &io::Error) {
        self.failure.get_or_insert(format!("cannot save {error}; earlier checkpoints are whole"));
    }

    fn flush(&mut self) -> Result<()> {
        let failure = self.wait().err().map(|error| error.to_string());
        fail_together(&self.job, failure)
    }
}

/// [`Checkpoints::after_step`], where all instances call `prepare` before a save. Unlike `state`,
/// it may make collective calls.
#[track_caller]
pub fn after_prepared_step<E: From<Error>>(
    checkpoints: &mut Checkpoints,
    prepare: impl FnOnce() -> Result<(), E>,
    state: impl FnOnce() -> Result<State, E>,
) -> Result<(), E> {
    checkpoints.step += 1;
    let step = checkpoints.step;
    gauges(&checkpoints.job).set_step(step, step - checkpoints.first_step);
    let is_due = checkpoints.every.is_due(step, checkpoints.last_save.elapsed());
    checkpoints.agree(is_due, prepare, state)
}

/// The steps that any instance sees in `directory`, in ascending order. A collective call.
pub fn saved_steps(job: &Job, directory: &Path) -> Result<Vec<u64>> {
    resume::steps(job, &for_reading(directory)?)
}

/// The state of `step`, or the newest whole one, without taking `directory`. A collective call.
pub fn load(job: &Job, directory: &Path, step: Option<u64>) -> Result<Option<(u64, State)>> {
    let found = resume::find(job, &for_reading(directory)?, step)?;
    Ok(found.whole.map(|one| (one.step, one.state)))
}

impl fmt::Debug for Checkpoints {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Checkpoints").finish_non_exhaustive()
    }
}

impl Drop for Checkpoints {
    fn drop(&mut self) {
        gauges(&self.job).set_can_stop(false);
        if let Err(error) = self.wait() {
            eprintln!("podrun: error: {error}");
        }
    }
}

/// Returns the folder of this instance's copy, if it keeps one, and its locks.
///
/// The first instance that cannot see what instance 0 writes keeps one in any case. So the loss of
/// one host loses nothing.
fn claim(
    job: &Job,
    directory: &Path,
    is_on_all_instances: bool,
) -> Result<(Option<PathBuf>, Vec<File>)> {
    let take = |path: Option<&Path>| {
        let lock = path.map(folder::claim).transpose();
        let refusal = lock.as_ref().err().map(|error| {
            format!(
                "cannot keep checkpoints in {}: {error}; choose another directory",
                directory.display()
            )
        });
        fail_together(job, refusal).map(|()| lock.ok().flatten())
    };
    let first = take((job.instance() == Instance(0)).then_some(directory))?;
    let has_copy = is_on_all_instances
        || (job.num_instances() > 1 && {
            // On a full disk there is no mark. The save will tell.
            let mark =
                resume::gather(job, &first.as_ref().and_then(|lock| folder::mark(lock).ok()))?
                    .swap_remove(0);
            let is_apart =
                first.is_none() && mark.is_some_and(|mark| !folder::has_mark(directory, &mark));
            resume::gather(job, &is_apart)?.iter().position(|&is_apart| is_apart)
                == Some(job.instance().0)
        });
    let copy = has_copy.then(|| directory.join(format!("{COPY_PREFIX}{}", job.instance())));
    let own = take(copy.as_deref())?;
    Ok((copy, first.into_iter().chain(own).collect()))
}

/// Absolute, since the program may change its working directory. `podrun verify` moves it.
fn located(directory: &Path) -> Result<PathBuf> {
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

/// Under `podrun verify`, a program still reads what other runs have saved.
fn for_reading(directory: &Path) -> Result<PathBuf> {
    Ok(Some(located(directory)?).filter(|moved| moved.exists()).unwrap_or(directory.into()))
}

fn fail_together(job: &Job, own: Option<String>) -> Result<()> {
    let first = resume::gather(job, &own)?.into_iter().flatten().next();
    first.map(Error::Checkpoint).map_or(Ok(()), Err)
}
