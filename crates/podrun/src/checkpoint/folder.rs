//! One writer's checkpoints on disk: each a folder `step-N`, which appears whole or not at all.
//!
//! It removes and replaces only podrun's own files of checkpoints whose manifests it has checked.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use podrun_log::debug;

use super::contents;
use super::files::{self, if_present, sync_folder};
use super::format::{CopyOrigin, MANIFEST, Manifest};
use super::listing::{self, Candidate, LocalCheckpoint, STEP_DIGITS};
use super::lock::FolderLock;
use super::marker::Marker;

/// Who writes the folder: instance 0, or an instance that keeps a copy of instance 0's checkpoints.
#[derive(Clone)]
pub enum Owner {
    FirstInstance(Marker),
    Backup(CopyOrigin),
}

#[derive(Clone)]
pub struct Folder {
    pub path: PathBuf,
    pub lock: Arc<FolderLock>,
    owner: Owner,
    keep: usize,
    /// The checkpoints that retention counts, the oldest first.
    kept: Vec<LocalCheckpoint>,
    /// The checkpoints that did not load. They are left for the user to look at.
    damaged: Vec<LocalCheckpoint>,
}

/// A checkpoint that is being written. Dropping it unfinished deletes it, which frees a full disk.
pub struct Draft {
    pub path: PathBuf,
}

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.path);
    }
}

impl Folder {
    pub fn new(path: PathBuf, lock: Arc<FolderLock>, owner: Owner, keep: usize) -> Self {
        Self { path, lock, owner, keep, kept: Vec::new(), damaged: Vec::new() }
    }

    /// Takes over the checkpoints that earlier attempts have left.
    pub fn adopt_existing(&mut self, damaged: &[Candidate]) -> io::Result<()> {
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

    /// The message for a failed save.
    pub fn explain(&self, step: u64, error: &io::Error) -> String {
        let what = format!("cannot save step {step} in {}", self.path.display());
        match self.lock.is_held() {
            true => format!("{what}: {error}; earlier checkpoints are whole"),
            false => {
                format!("{what}: it was deleted, or a later start or another job has taken it")
            }
        }
    }

    pub fn draft(&self) -> io::Result<Draft> {
        let path = self.lock.temp_path();
        fs::create_dir(&path)?;
        Ok(Draft { path })
    }

    /// The checkpoint from which the next may take unchanged files.
    pub fn newest(&self) -> Option<&Path> {
        self.kept.last().map(|one| &*one.path)
    }

    /// Returns where `step` lies, unless this is another host's copy.
    pub fn first_copy_of(&self, step: u64) -> Option<&PathBuf> {
        let found = self.kept.iter().find(|one| one.candidate.step == step);
        found.filter(|_| matches!(self.owner, Owner::FirstInstance(_))).map(|one| &one.path)
    }

    /// Makes `draft`, whose files are synced, a checkpoint, and then removes those that it makes obsolete.
    pub fn commit(&mut self, draft: Draft, mut manifest: Manifest) -> io::Result<()> {
        let step = manifest.step;
        // This replaces any earlier checkpoint of its step, and inherits its place in `keep`.
        manifest.role.is_temporary &=
            self.kept.iter().all(|one| one.candidate.step != step || is_temporary(one));
        manifest.role.copy_of = match &self.owner {
            Owner::FirstInstance(_) => None,
            Owner::Backup(origin) => Some(origin.clone()),
        };
        let mut file = File::create(draft.path.join(MANIFEST))?;
        file.write_all(&manifest.text()?)?;
        file.sync_all()?;
        sync_folder(&draft.path)?;

        for damaged in self.damaged.extract_if(.., |one| one.candidate.step == step) {
            set_aside(&damaged.path, "damaged", &self.lock)?;
        }
        let mut path = self.free_name(step)?;
        fs::rename(&draft.path, &path)?;
        sync_folder(&self.path)?;
        for replaced in self.kept.extract_if(.., |one| one.candidate.step == step) {
            remove(&replaced, &self.lock)?;
        }
        let usual = self.free_name(step)?;
        if usual.as_os_str().len() < path.as_os_str().len() {
            fs::rename(&path, &usual)?;
            path = usual;
        }
        debug!("wrote {}", path.display());
        let index = self.kept.partition_point(|one| one.candidate.step < step);
        self.kept.splice(index..index, listing::inspect(&path, Some(step))?);
        // Other sites may yet fail to commit their parts, and then the one before is the newest.
        let before = self.kept[..index].last().map(|one| one.candidate.step);
        let newest_whole = if manifest.role.spread_id.is_some() { before } else { Some(step) };
        newest_whole.map_or(Ok(()), |step| self.apply_retention(step))?;
        if let Owner::FirstInstance(marker) = &mut self.owner {
            marker.saved_step = Some(step);
            // If this fails, a copy of this step outlives a deletion, which loses no data.
            let _ = marker.write(&self.path, &self.lock);
        }
        Ok(())
    }

    /// A free name for `step`. The usual name may be taken, by a folder of the user's or by an
    /// earlier save of the same step. A name with more leading zeros loads just as well.
    fn free_name(&self, step: u64) -> io::Result<PathBuf> {
        first_free((STEP_DIGITS..).map(|digits| self.path.join(format!("step-{step:0digits$}"))))
    }

    fn apply_retention(&mut self, step: u64) -> io::Result<()> {
        if self.kept.len() > self.keep {
            self.kept.retain(|one| one.path.exists());
        }
        let counts = |one: &LocalCheckpoint| one.candidate.step <= step && !is_temporary(one);
        let mut surplus =
            self.kept.iter().filter(|one| counts(one)).count().saturating_sub(self.keep);
        let is_obsolete = |one: &mut LocalCheckpoint| {
            let is_surplus = surplus > 0 && counts(one);
            surplus -= usize::from(is_surplus);
            is_surplus || (is_temporary(one) && one.candidate.step < step)
        };
        self.kept.extract_if(.., is_obsolete).try_for_each(|old| remove(&old, &self.lock))
    }
}

fn serial(entry: &LocalCheckpoint) -> u64 {
    entry.candidate.role.as_ref().map_or(0, |role| role.serial)
}

fn is_temporary(entry: &LocalCheckpoint) -> bool {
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

/// Deletes a checkpoint, but leaves whatever the user has put into its folder, or in its place.
fn remove(entry: &LocalCheckpoint, lock: &FolderLock) -> io::Result<()> {
    let now = listing::inspect(&entry.path, Some(entry.candidate.step))?;
    if now.is_none_or(|now| now.candidate.role != entry.candidate.role) {
        return Ok(());
    }
    debug!("deleting {}", entry.path.display());
    let (names, trash) = (files::names(&entry.path)?, lock.temp_path());
    let is_ours = |name: &String| name == MANIFEST || contents::is_file_name(name);
    if names.iter().all(is_ours) {
        fs::rename(&entry.path, &trash)?;
    } else {
        fs::create_dir(&trash)?;
        for name in names.iter().filter(|name| is_ours(name)) {
            if_present(fs::rename(entry.path.join(name), trash.join(name)))?;
        }
    }
    // NFS cannot remove a file that a resume has open. It is then removed with the work folder.
    let _ = fs::remove_dir_all(trash);
    Ok(())
}

/// Renames a checkpoint to `NAME.REASON-N`, where it is neither loaded nor removed.
pub fn set_aside(path: &Path, reason: &str, lock: &FolderLock) -> io::Result<()> {
    let aside = first_free((1..).map(|count| path.with_extension(format!("{reason}-{count}"))))?;
    if !lock.is_held() {
        return Err(io::ErrorKind::NotFound.into());
    }
    debug!("moving {} to {}", path.display(), aside.display());
    if_present(fs::rename(path, aside)).map(drop)
}
