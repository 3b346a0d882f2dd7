//! Writes one instance's checkpoints, each on a thread while training goes on.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};

use podrun_collective::{Error, Result, counters};
use podrun_layout::Instance;
use podrun_rendezvous::Report;
use serde_json::{Map, Value};

use super::agreement::{broadcast, fail_together};
use super::contents::Contents;
use super::folder::{Draft, Folder};
use super::format::{Fingerprint, Lineage, Manifest};
use super::part::{Part, Previous};
use super::sharded::Plan;
use super::sites::Sites;
use super::state::State;
use crate::Job;

/// While it lives, the agent lets this instance go on after a peer's death.
pub struct SaveGuard(Job);

impl SaveGuard {
    pub fn begin(job: &Job) -> Self {
        counters(job).begin_save();
        Self(job.share())
    }
}

impl Drop for SaveGuard {
    fn drop(&mut self) {
        counters(&self.0).end_save();
    }
}

/// A save's work. A leader's returns the draft, with what is in it.
type Work = Box<dyn FnOnce(Option<&Folder>) -> io::Result<Option<(Draft, Contents)>> + Send>;

pub struct Writer {
    job: Job,
    sites: Sites,
    /// `None` unless this instance leads a site, or keeps a copy of its own.
    folder: Option<Folder>,
    /// Whether it writes a copy of a state that is not sharded.
    pub has_copy: bool,
    /// Instance 0 keeps the directory locked even when it writes only its copy.
    _held: Vec<Folder>,
    fingerprint: Fingerprint,
    /// The hash by which the launcher knows the directory.
    directory_key: u64,
    thread: Option<JoinHandle<(Option<Folder>, io::Result<()>)>>,
    step: u64,
    /// If the last save is sharded, the flag that makes a leader stop waiting for the others.
    is_abandoned: Option<Arc<AtomicBool>>,
    /// The error of a finished write, until it is reported.
    failure: Option<String>,
}

impl Writer {
    pub fn new(
        job: &Job,
        sites: Sites,
        (held, folder): (Vec<Folder>, Option<Folder>),
        fingerprint: Fingerprint,
        directory_key: u64,
    ) -> Self {
        let (job, (thread, step, is_abandoned, failure)) = (job.share(), Default::default());
        Self {
            job,
            sites,
            has_copy: folder.is_some(),
            _held: held,
            folder,
            fingerprint,
            directory_key,
            thread,
            step,
            is_abandoned,
            failure,
        }
    }

    /// Saves a state that this instance holds whole.
    pub fn start(&mut self, guard: SaveGuard, step: u64, role: Lineage, state: State) {
        let State { tensors, tied, values } = state;
        let work = move |folder: Option<&Folder>| {
            let Some(folder) = folder else { return Ok(None) };
            let (draft, part) = (folder.draft()?, Part { instance: 0, tensors, tied });
            let previous = folder.newest().and_then(|path| Previous::read(path.into()));
            let written = part.write(&draft.path, previous.as_ref())?;
            Ok(Some((draft, Contents { num_parts: 1, ..written })))
        };
        let manifest = Manifest::new(step, role, self.fingerprint.clone(), values);
        self.spawn(guard, manifest, Box::new(work), true);
    }

    /// Saves what this instance holds of a sharded state. A collective call.
    pub fn start_sharded(
        &mut self,
        guard: SaveGuard,
        (step, mut role): (u64, Lineage),
        parts: Vec<Part>,
        mut values: Map<String, Value>,
    ) -> Result<()> {
        let job = &self.job;
        let sites = self.sites.all(job, &mut self.folder)?;
        let has_backups = sites.len() > 1;
        if has_backups {
            let id =
                podrun_net::random_id().map_err(|error| Error::Checkpoint(error.to_string()))?;
            let own = (job.instance() == Instance(0)).then_some((id, values));
            let id;
            (id, values) = broadcast(job, own, Instance(0))?;
            role.spread_id = Some(id);
        }
        let place = (&*self.sites.directory, self.folder.as_ref());
        let (plan, draft) = Plan::new(job, place, sites, step)?;
        let (flag, key) = (plan.is_abandoned.clone(), self.directory_key);
        let work = move |_: Option<&Folder>| {
            plan.write(parts, key)?;
            draft.map(|draft| Ok((draft, plan.collect()?))).transpose()
        };
        let manifest = Manifest::new(step, role, self.fingerprint.clone(), values);
        let may_use_thread = !has_backups || podrun_collective::allows_threads(job);
        self.spawn(guard, manifest, Box::new(work), may_use_thread);
        self.is_abandoned = Some(flag);
        Ok(())
    }

    fn spawn(
        &mut self,
        guard: SaveGuard,
        mut manifest: Manifest,
        work: Work,
        may_use_thread: bool,
    ) {
        self.join();
        let (mut folder, directory, step) =
            (self.folder.clone(), self.directory_key, manifest.step);
        let write = move || {
            let saved = work(folder.as_ref()).and_then(|written| {
                if let Some((folder, (draft, contents))) = folder.as_mut().zip(written) {
                    manifest.contents = Some(contents);
                    folder.commit(draft, manifest)?;
                    report_saved(&guard.0, folder, directory, step);
                }
                Ok(())
            });
            drop(guard);
            (folder, saved)
        };
        podrun_log::debug!("saving step {step} in the background");
        self.step = step;
        if !may_use_thread {
            return self.take_outcome(write());
        }
        match thread::Builder::new().name("checkpoint".into()).spawn(write) {
            Ok(thread) => self.thread = Some(thread),
            Err(error) => self.fail(&error),
        }
    }

    /// Whether a write has failed that has not been reported yet. It does not wait.
    pub fn has_failed(&mut self) -> bool {
        if self.thread.as_ref().is_some_and(JoinHandle::is_finished) {
            self.join();
        }
        self.failure.is_some()
    }

    /// Waits for this instance's last write, and says whether it failed.
    pub fn wait(&mut self) -> Result<(), String> {
        self.join();
        self.failure.take().map_or(Ok(()), Err)
    }

    /// Waits for all instances' last writes. A collective call.
    pub fn flush(&mut self) -> Result<()> {
        // A leader must not wait for the part of one that has failed, so the others report first.
        if let Some(is_abandoned) = self.is_abandoned.take() {
            let own = if self.folder.is_some() { Ok(()) } else { self.wait() };
            fail_together(&self.job, own).inspect_err(|error| {
                is_abandoned.store(matches!(error, Error::Checkpoint(_)), Relaxed);
                let _ = self.wait();
            })?;
        }
        let own = self.wait();
        fail_together(&self.job, own)
    }

    fn join(&mut self) {
        match self.thread.take().map(JoinHandle::join) {
            Some(Ok(outcome)) => self.take_outcome(outcome),
            Some(Err(_)) => self.fail(&io::Error::other("its thread panicked")),
            None => {}
        }
    }

    fn take_outcome(&mut self, (folder, saved): (Option<Folder>, io::Result<()>)) {
        self.folder = folder;
        saved.unwrap_or_else(|error| self.fail(&error));
    }

    fn fail(&mut self, error: &io::Error) {
        // The job's cause is then the lost instance, and not this save.
        if self.is_abandoned.is_some() && podrun_collective::has_failed(&self.job) {
            return;
        }
        let (step, directory) = (self.step, self.sites.directory.display());
        let of_part = || {
            format!(
                "cannot save step {step} in {directory}: {error}; earlier checkpoints are whole"
            )
        };
        let text = self.folder.as_ref().map_or_else(of_part, |folder| folder.explain(step, error));
        self.failure.get_or_insert(text);
    }
}

/// Tells the launcher that `folder`, whose key is `directory`, has `step` whole.
pub(super) fn report_saved(
    group: &podrun_collective::Group,
    folder: &Folder,
    directory: u64,
    step: u64,
) {
    podrun_collective::report(group, Report::Saved { directory, step });
    if let Some(path) = folder.first_copy_of(step) {
        podrun_collective::report(group, Report::Checkpoint(Report::cut(&path.to_string_lossy())));
    }
}
