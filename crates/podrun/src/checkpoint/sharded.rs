//! Saves a state of which each instance holds a part.
//!
//! Each writes its part into its site's draft, and then a *receipt*: the list of what it has
//! written. The site's leader waits for all receipts, and commits the manifest. That needs no
//! collective call, so it happens in the background, and also while the job is failing.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use podrun_collective::Result;
use podrun_layout::Instance;

use super::agreement::{fail_together, gather};
use super::contents::Contents;
use super::folder::{Draft, Folder};
use super::part::{Part, Previous};
use super::{backup, files};
use crate::Job;

const PAUSE: Duration = Duration::from_millis(5);
/// In a job that has failed, an instance on another host is given up after so long without a write.
const PATIENCE: Duration = Duration::from_secs(5);

/// One instance's share in a save.
pub struct Plan {
    job: Job,
    sites: Vec<Vec<usize>>,
    /// The site's draft and its newest checkpoint, as this instance sees them.
    draft: PathBuf,
    previous: Option<PathBuf>,
    /// Set once the instances know that some part has failed.
    pub is_abandoned: Arc<AtomicBool>,
}

impl Plan {
    /// Also returns the draft, on a leader. A collective call.
    pub fn new(
        job: &Job,
        (directory, folder): (&Path, Option<&Folder>),
        sites: Vec<Vec<usize>>,
        step: u64,
    ) -> Result<(Self, Option<Draft>)> {
        let draft = folder.map(|it| it.draft().map_err(|error| it.explain(step, &error)));
        let draft = fail_together(job, draft.transpose())?;
        let relative = |path: &Path| path.strip_prefix(directory).unwrap_or(path).to_owned();
        let previous = folder.and_then(Folder::newest).map(relative);
        let mut all = gather(job, &(draft.as_ref().map(|draft| relative(&draft.path)), previous))?;
        let (shared, previous) = all.swap_remove(members(job, &sites)[0]);
        let plan = Self {
            job: job.share(),
            sites,
            draft: directory.join(shared.unwrap_or_default()),
            previous: previous.map(|path| directory.join(path)),
            is_abandoned: Arc::default(),
        };
        Ok((plan, draft))
    }

    /// Writes `parts`, those of which this instance keeps a copy, and the receipt.
    pub fn write(&self, parts: Vec<Part>, directory_key: u64) -> io::Result<()> {
        let written = self.write_parts(parts, backup::tag(directory_key));
        let receipt = serde_json::to_vec(&written.as_ref().map_err(ToString::to_string))?;
        let path = self.draft.join(receipt_name(self.job.instance().0));
        let unfinished = path.with_extension("unfinished");
        let told = fs::write(&unfinished, receipt).and_then(|()| fs::rename(unfinished, path));
        written.and(told)
    }

    fn write_parts(&self, parts: Vec<Part>, tag: i64) -> io::Result<Contents> {
        let previous = self.previous.clone().and_then(Previous::read);
        let mut all = Ok(Contents::default());
        // The peers wait for the transfers, so those go on after a failed write.
        let mut write = |part: &Part| {
            if let Ok(so_far) = &mut all {
                match part.write(&self.draft, previous.as_ref()) {
                    Ok(written) => so_far.merge(written),
                    Err(error) => all = Err(error),
                }
            }
        };
        parts.iter().for_each(&mut write);
        backup::exchange(&self.job, (&self.sites, tag), parts, |kept| write(&kept))
            .map_err(io::Error::other)?;
        all.map(|all| Contents { num_parts: self.job.num_instances(), ..all })
    }

    /// On a leader: waits for the site's receipts, and returns what they list.
    pub fn collect(&self) -> io::Result<Contents> {
        let (mut all, mut missing) =
            (Contents::default(), members(&self.job, &self.sites).to_vec());
        let (mut size, mut last_change) = (0, Instant::now());
        loop {
            let has_left = |&one: &usize| podrun_collective::has_left(&self.job, Instance(one));
            let left: Vec<_> = missing.iter().copied().filter(has_left).collect();
            // A listing, unlike a lookup of one name, makes NFS ask its server.
            let names = files::names(&self.draft)?;
            for instance in missing.extract_if(.., |&mut one| names.contains(&receipt_name(one))) {
                let path = self.draft.join(receipt_name(instance));
                let receipt: Result<_, String> = serde_json::from_slice(&fs::read(&path)?)?;
                all.merge(
                    receipt
                        .map_err(|why| io::Error::other(format!("instance {instance}: {why}")))?,
                );
                fs::remove_file(path)?;
            }
            let Some(&first) = missing.first() else { return Ok(all) };
            let has_failed = podrun_collective::has_failed(&self.job);
            let len = |name: &String| self.draft.join(name).metadata().map_or(0, |it| it.len());
            let now = if has_failed { names.iter().map(len).sum() } else { size + 1 };
            if now != size {
                (size, last_change) = (now, Instant::now());
            }
            let is_given_up = self.is_abandoned.load(Relaxed) || last_change.elapsed() > PATIENCE;
            let lost = left.into_iter().find(|one| missing.contains(one));
            if let Some(instance) = lost.or(is_given_up.then_some(first)) {
                let why = format!("instance {instance} did not finish its part");
                return Err(io::Error::new(io::ErrorKind::BrokenPipe, why));
            }
            thread::sleep(PAUSE);
        }
    }
}

fn members<'a>(job: &Job, sites: &'a [Vec<usize>]) -> &'a [usize] {
    sites.iter().find(|members| members.contains(&job.instance().0)).expect("each has a site")
}

fn receipt_name(instance: usize) -> String {
    format!("receipt-{instance}.json")
}
