//! One writer's checkpoints on disk: each a folder `step-N`, which appears whole or not at all.
//!
//! It removes and replaces only the two files of checkpoints whose manifests it has checked.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::claim::{Claim, sync_folder};
use super::deletion::Label;
use super::format::{MANIFEST, Manifest, Origin, TENSORS};
use super::listing::{self, Candidate, Entry, STEP_DIGITS, if_present};

/// Whose folder it is.
#[derive(Clone)]
pub enum Owner {
    FirstInstance(Label),
    Copier(Origin),
}

#[derive(Clone)]
pub struct Folder {
    pub path: PathBuf,
    pub claim: Arc<Claim>,
    owner: Owner,
    keep: usize,
    /// Those that retention counts, the oldest first.
    kept: Vec<Entry>,
    /// Those that did not load. They are left for the user to look at.
    damaged: Vec<Entry>,
}

/// A checkpoint that is being written. If it is dropped unfinished, a full disk gets its space
/// back.
pub struct Draft {
    path: PathBuf,
    pub tensors: BufWriter<File>,
}

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.path);
    }
}

impl Folder {
    pub fn new(path: PathBuf, claim: Arc<Claim>, owner: Owner, keep: usize) -> Self {
        Self { path, claim, owner, keep, kept: Vec::new(), damaged: Vec::new() }
    }

    /// Takes over the checkpoints that earlier starts have left.
    pub fn take_stock(&mut self, damaged: &[Candidate]) -> io::Result<()> {
        let mut all = listing::list(&self.path)?;
        let is_first = matches!(self.owner, Owner::FirstInstance(_));
        all.retain(|one| (is_first || one.candidate.may_be_copy()) && !one.path.is_symlink());
        (self.damaged, self.kept) =
            all.into_iter().partition(|one| damaged.contains(&one.candidate));
        self.kept.retain(|one| one.candidate.role.is_some());
        self.kept.sort_by_key(|one| (one.candidate.step, serial(one), one.candidate.modified));
        Ok(())
    }

    pub fn has(&self, manifest: &Manifest) -> bool {
        let wanted = (manifest.step, manifest.role.serial);
        self.kept.iter().any(|one| (one.candidate.step, serial(one)) == wanted)
    }

    /// Says what could not be saved, and why.
    pub fn explain(&self, step: u64, error: &io::Error) -> String {
        let what = format!("cannot save step {step} in {}", self.path.display());
        match self.claim.is_held() {
            true => format!("{what}: {error}; earlier checkpoints are whole"),
            false => {
                format!("{what}: it was deleted, or a later start or another job has taken it")
            }
        }
    }

    pub fn draft(&self) -> io::Result<Draft> {
        let path = self.claim.new_place();
        fs::create_dir(&path)?;
        Ok(Draft { tensors: BufWriter::new(File::create(path.join(TENSORS))?), path })
    }

    /// Makes `draft` a checkpoint, and then removes those that it makes obsolete.
    pub fn commit(&mut self, mut draft: Draft, mut manifest: Manifest) -> io::Result<()> {
        let step = manifest.step;
        // It takes the place of any earlier one of its step, and so that one's share of `keep`.
        manifest.role.is_temporary &=
            self.kept.iter().all(|one| one.candidate.step != step || is_temporary(one));
        manifest.role.copy_of = match &self.owner {
            Owner::FirstInstance(_) => None,
            Owner::Copier(origin) => Some(origin.clone()),
        };
        draft.tensors.flush()?;
        draft.tensors.get_ref().sync_all()?;
        let mut file = File::create(draft.path.join(MANIFEST))?;
        file.write_all(&manifest.text()?)?;
        file.sync_all()?;
        sync_folder(&draft.path)?;

        for damaged in self.damaged.extract_if(.., |one| one.candidate.step == step) {
            set_aside(&damaged.path, "damaged", &self.claim)?;
        }
        let mut path = self.free_name(step)?;
        fs::rename(&draft.path, &path)?;
        sync_folder(&self.path)?;
        for replaced in self.kept.extract_if(.., |one| one.candidate.step == step) {
            remove(&replaced, &self.claim)?;
        }
        let usual = self.free_name(step)?;
        if usual.as_os_str().len() < path.as_os_str().len() {
            fs::rename(&path, &usual)?;
            path = usual;
        }
        let place = self.kept.partition_point(|one| one.candidate.step < step);
        self.kept.splice(place..place, listing::inspect(&path, Some(step))?);
        self.apply_retention(step)?;
        if let Owner::FirstInstance(label) = &mut self.owner {
            label.saved_step = Some(step);
            // Without it, a copy of this step would outlive a deletion, which loses nothing.
            let _ = label.write(&self.path, &self.claim);
        }
        Ok(())
    }

    /// The usual name may be taken, by the user's folder or by the same step with earlier values.
    /// One with more zeros loads just as well.
    fn free_name(&self, step: u64) -> io::Result<PathBuf> {
        first_free((STEP_DIGITS..).map(|digits| self.path.join(format!("step-{step:0digits$}"))))
    }

    fn apply_retention(&mut self, step: u64) -> io::Result<()> {
        if self.kept.len() > self.keep {
            self.kept.retain(|one| one.path.exists());
        }
        let counts = |one: &Entry| one.candidate.step <= step && !is_temporary(one);
        let mut surplus =
            self.kept.iter().filter(|one| counts(one)).count().saturating_sub(self.keep);
        let is_obsolete = |one: &mut Entry| {
            let is_surplus = surplus > 0 && counts(one);
            surplus -= usize::from(is_surplus);
            is_surplus || (is_temporary(one) && one.candidate.step < step)
        };
        self.kept.extract_if(.., is_obsolete).try_for_each(|old| remove(&old, &self.claim))
    }
}

fn serial(entry: &Entry) -> u64 {
    entry.candidate.role.as_ref().map_or(0, |role| role.serial)
}

fn is_temporary(entry: &Entry) -> bool {
    entry.candidate.role.as_ref().is_some_and(|role| role.is_temporary)
}

fn first_free(paths: impl Iterator<Item = PathBuf>) -> io::Result<PathBuf> {
    for path in paths {
        if if_present(path.symlink_metadata())?.is_none() {
            return Ok(path);
        }
    }
    Err(io::Error::other("no name is free"))
}

/// Leaves whatever the user has put into the folder, or in its place.
fn remove(entry: &Entry, claim: &Claim) -> io::Result<()> {
    let now = listing::inspect(&entry.path, Some(entry.candidate.step))?;
    if now.is_none_or(|now| now.candidate.role != entry.candidate.role) {
        return Ok(());
    }
    let (names, trash) = (listing::names(&entry.path)?, claim.new_place());
    if names.iter().all(|name| [TENSORS, MANIFEST].contains(&&**name)) {
        fs::rename(&entry.path, &trash)?;
    } else {
        fs::create_dir(&trash)?;
        for name in [TENSORS, MANIFEST] {
            if_present(fs::rename(entry.path.join(name), trash.join(name)))?;
        }
    }
    // NFS keeps a file that a resume still has open. It goes with the work folder then.
    let _ = fs::remove_dir_all(trash);
    Ok(())
}

/// Renames a checkpoint to `NAME.REASON-N`, where it is neither loaded nor removed.
pub fn set_aside(path: &Path, reason: &str, claim: &Claim) -> io::Result<()> {
    let aside = first_free((1..).map(|count| path.with_extension(format!("{reason}-{count}"))))?;
    if !claim.is_held() {
        return Err(io::ErrorKind::NotFound.into());
    }
    if_present(fs::rename(path, aside)).map(drop)
}
