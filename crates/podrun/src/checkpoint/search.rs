//! Finds the newest whole checkpoint that any instance can see. All calls are collective.

use std::cmp::Reverse;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use podrun_collective::{Error, Result};
use podrun_layout::Instance;
use serde::{Deserialize, Serialize};

use super::agreement::{broadcast, cannot_read, fail_together, gather, say};
use super::deletion::{self, Label, View};
use super::format::{Flaw, Index, MANIFEST, Manifest, TENSORS};
use super::listing::{self, Candidate, Entry, at, if_present};
use super::saved::Saved;
use crate::Job;

/// What all instances together see in a directory.
pub struct Survey<'a> {
    job: &'a Job,
    directory: &'a Path,
    own: Vec<Entry>,
    /// The newest first, each with the first instance that sees it.
    candidates: Vec<(Candidate, Instance)>,
    /// Copies whose originals the user has deleted.
    pub deleted: Vec<Candidate>,
    exists: bool,
    heeds_deletions: bool,
}

#[derive(Default)]
pub struct Found {
    pub saved: Option<Saved>,
    /// Those that were passed over.
    pub damaged: Vec<Candidate>,
}

/// What the holder of a candidate makes of it.
#[derive(Serialize, Deserialize)]
enum Check {
    Whole(Box<Manifest>, Index),
    Flawed(Flaw),
    /// A job that is running has removed or replaced it since the listing.
    Gone,
    Unreadable(String),
}

impl<'a> Survey<'a> {
    /// `directory` may be a checkpoint's own folder. Without `heeds_deletions`, all copies count.
    pub fn take(job: &'a Job, directory: &'a Path, heeds_deletions: bool) -> Result<Self> {
        let (view, own) = fail_together(job, look(directory).map_err(|it| cannot_read(&it)))?;
        let views = gather(job, &view)?;
        let deleted = if heeds_deletions { deletion::deleted(&views) } else { Vec::new() };
        let exists = views.iter().any(|view| view.exists);
        let seen = views.into_iter().enumerate().flat_map(|(instance, view)| {
            view.candidates.into_iter().map(move |one| (one, Instance(instance)))
        });
        let mut candidates: Vec<_> = seen.filter(|(one, _)| !deleted.contains(one)).collect();
        // One without a manifest may be its step's latest, so the user is told of it.
        let rank = |one: &Candidate| {
            let role = one.role.as_ref().map(|role| (role.serial, role.copy_of.is_none()));
            (one.step, role.unwrap_or((u64::MAX, true)), one.modified, one.inode)
        };
        candidates.sort_by_key(|(one, holder)| (Reverse(rank(one)), *holder));
        candidates.dedup_by(|a, b| a.0 == b.0);
        Ok(Self { job, directory, own, candidates, deleted, exists, heeds_deletions })
    }

    /// In ascending order.
    pub fn steps(&self) -> Vec<u64> {
        let mut steps: Vec<_> = self.candidates.iter().rev().map(|(one, _)| one.step).collect();
        steps.dedup();
        steps
    }

    /// Where this instance sees `candidate`.
    pub fn path_of(&self, candidate: &Candidate) -> Option<&PathBuf> {
        self.own.iter().find(|one| one.candidate == *candidate).map(|one| &one.path)
    }

    pub fn require_directory(self) -> Result<Self> {
        if self.exists || !self.deleted.is_empty() {
            return Ok(self);
        }
        Err(Error::Checkpoint(format!(
            "{} is no directory; give that of a run's checkpoints, or one step's folder",
            self.directory.display()
        )))
    }

    /// The newest whole one, of those with `step` if that is given. It is an error if there are
    /// some, and none is whole.
    pub fn find(&self, step: Option<u64>) -> Result<Found> {
        let (job, mut damaged) = (self.job, Vec::new());
        let is_wanted = |(one, _): &&(Candidate, _)| step.is_none_or(|step| step == one.step);
        for &(ref candidate, holder) in self.candidates.iter().filter(is_wanted) {
            let path = self.path_of(candidate).cloned();
            let own = path.as_ref().filter(|_| holder == job.instance()).map(|path| {
                let unreadable = |error| (Check::Unreadable(cannot_read(&error)), None);
                let (check, file) = check(path, candidate).unwrap_or_else(unreadable);
                ((path.display().to_string(), check), file)
            });
            let (own, file) = own.unzip();
            let (name, check) = broadcast(job, own, holder)?;
            match check {
                Check::Whole(manifest, index) => {
                    let (job, file, manifest) = (job.share(), file.flatten(), *manifest);
                    let saved = Some(Saved { job, holder, file, path, name, manifest, index });
                    return Ok(Found { saved, damaged });
                }
                Check::Gone => {
                    return Survey::take(job, self.directory, self.heeds_deletions)?.find(step);
                }
                Check::Unreadable(why) => return Err(Error::Checkpoint(why)),
                Check::Flawed(Flaw::Newer(why)) => {
                    return Err(Error::Checkpoint(format!("cannot load {name}: {why}")));
                }
                Check::Flawed(Flaw::Damaged(why)) => {
                    say(job, &format!("warning: {name} is damaged, and is passed over: {why}"));
                    damaged.push(candidate.clone());
                }
            }
        }
        let directory = self.directory.display();
        match step {
            _ if damaged.is_empty() => Ok(Found::default()),
            Some(step) => Err(Error::Checkpoint(format!(
                "step {step} in {directory} is damaged; load another step"
            ))),
            None => Err(Error::Checkpoint(format!(
                "no checkpoint in {directory} is whole; to start over, move them away or choose \
                 another directory"
            ))),
        }
    }
}

fn look(directory: &Path) -> io::Result<(View, Vec<Entry>)> {
    let metadata = if_present(directory.metadata()).map_err(at(directory))?;
    let own = match listing::as_checkpoint(directory)? {
        Some(itself) => vec![itself],
        None => [listing::list(directory)?, listing::list_copies(directory)?].concat(),
    };
    let view = View {
        host: deletion::host_id(),
        exists: metadata.is_some_and(|metadata| metadata.is_dir()),
        label: Label::read(directory)?,
        candidates: own.iter().map(|entry| entry.candidate.clone()).collect(),
    };
    Ok((view, own))
}

/// Also returns the tensors' file of one that is whole.
fn check(folder: &Path, candidate: &Candidate) -> io::Result<(Check, Option<File>)> {
    let (manifest, tensors) = (folder.join(MANIFEST), folder.join(TENSORS));
    let text = if_present(fs::read(&manifest)).map_err(at(&manifest))?;
    let file = if_present(File::open(&tensors)).map_err(at(&tensors))?;
    let now = listing::inspect(folder, Some(candidate.step))?;
    if now.is_none_or(|now| now.candidate != *candidate) {
        return Ok((Check::Gone, None));
    }
    let missing = |name| Flaw::Damaged(format!("{name} is missing"));
    let parsed = text.ok_or_else(|| missing(MANIFEST)).and_then(|text| Manifest::parse(&text));
    Ok(match (parsed, file) {
        (Err(flaw), _) => (Check::Flawed(flaw), None),
        (Ok(_), None) => (Check::Flawed(missing(TENSORS)), None),
        (Ok(manifest), Some(file)) => match manifest.check_tensors(&file).map_err(at(&tensors))? {
            Ok(index) => (Check::Whole(Box::new(manifest), index), Some(file)),
            Err(flaw) => (Check::Flawed(flaw), None),
        },
    })
}
