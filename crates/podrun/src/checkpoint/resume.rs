//! Finds the newest whole checkpoint that any instance can see, and hands it to all.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use podrun_collective::{Error, Result};
use podrun_layout::Instance;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::format::{self, Fingerprint, Flaw, MANIFEST, TENSORS};
use super::state::State;
use super::{COPY_PREFIX, folder};
use crate::{Job, strings};

/// Instances that share a file system all see the same ones.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Candidate {
    step: u64,
    /// Of two with one step, the later has the later values.
    modified: (i64, i64),
    inode: u64,
}

#[derive(Default)]
pub struct Found {
    pub whole: Option<Whole>,
    /// Those that this instance can see.
    pub damaged: Vec<(u64, PathBuf)>,
}

pub struct Whole {
    pub step: u64,
    pub state: State,
    name: String,
    fingerprint: Fingerprint,
}

fn say(job: &Job, text: &str) {
    if job.instance() == Instance(0) {
        eprintln!("podrun: {text}");
    }
}

/// The newest in `directory`, or else in `start_from`. Tells the user which.
pub fn resume(
    job: &Job,
    directory: &Path,
    start_from: Option<&Path>,
    fingerprint: &Fingerprint,
) -> Result<Found> {
    let mut found = find(job, directory, None)?;
    if let Some(other) = start_from.filter(|_| found.whole.is_none()) {
        found.whole = find(job, other, None)?.whole;
        if found.whole.is_none() {
            say(job, &format!("note: {} has no checkpoint to start from", other.display()));
        }
    }
    if let Some(whole) = &found.whole {
        say(job, &format!("resuming after step {}, from {}", whole.step, whole.name));
        if let Some(changes) = differences(&whole.fingerprint, fingerprint) {
            say(job, &format!("warning: the bits may differ from an unbroken run's: {changes}"));
        }
    }
    Ok(found)
}

pub fn steps(job: &Job, directory: &Path) -> Result<Vec<u64>> {
    let own: Vec<_> = candidates(directory).iter().map(|(one, _)| one.step).collect();
    Ok(gather(job, &own)?.into_iter().flatten().collect::<BTreeSet<_>>().into_iter().collect())
}

/// The newest whole one, of those with `step` if that is given.
pub fn find(job: &Job, directory: &Path, step: Option<u64>) -> Result<Found> {
    let mut own = candidates(directory);
    own.retain(|(one, _)| step.is_none_or(|step| step == one.step));
    let seen =
        gather(job, &own.iter().map(|(candidate, _)| candidate).cloned().collect::<Vec<_>>())?;
    let of_instance =
        |(holder, all): (usize, Vec<_>)| all.into_iter().map(move |one| (one, holder));
    let mut all: Vec<(Candidate, usize)> =
        seen.into_iter().enumerate().flat_map(of_instance).collect();
    all.sort_by(|a, b| b.0.cmp(&a.0).then(a.1.cmp(&b.1)));
    all.dedup_by(|a, b| a.0 == b.0);

    let mut found = Found::default();
    for (candidate, holder) in all {
        let path = own.iter().find(|(one, _)| *one == candidate).map(|(_, path)| path);
        let (name, files) = fetch(job, Instance(holder), path)?;
        match files.and_then(|[manifest, tensors]| format::read(&manifest, &tensors)) {
            Ok((manifest, state)) => {
                let (step, fingerprint) = (manifest.step, manifest.fingerprint);
                return Ok(Found {
                    whole: Some(Whole { step, state, name, fingerprint }),
                    ..found
                });
            }
            Err(Flaw::Newer(why)) => {
                return Err(Error::Checkpoint(format!("cannot load {name}: {why}")));
            }
            Err(Flaw::Damaged(why)) => {
                say(job, &format!("warning: {name} is damaged, and is passed over: {why}"));
                found.damaged.push((candidate.step, path.cloned().unwrap_or_default()));
            }
        }
    }
    if found.damaged.is_empty() || step.is_some() {
        return Ok(found);
    }
    Err(Error::Checkpoint(format!(
        "no checkpoint in {} is whole; to start over, move them away or choose another directory",
        directory.display()
    )))
}

fn candidates(directory: &Path) -> Vec<(Candidate, PathBuf)> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let copies =
        entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(COPY_PREFIX));
    let folders = copies.map(|entry| entry.path()).chain([directory.to_owned()]);
    let candidate = |(step, path): (u64, PathBuf)| {
        let metadata = path.metadata().ok()?;
        let modified = (metadata.mtime(), metadata.mtime_nsec());
        Some((Candidate { step, modified, inode: metadata.ino() }, path))
    };
    folders.flat_map(|path| folder::list(&path)).filter_map(candidate).collect()
}

type Files = std::result::Result<[Vec<u8>; 2], Flaw>;

/// The checkpoint's name, and its files if `holder` finds them whole.
fn fetch(job: &Job, holder: Instance, path: Option<&PathBuf>) -> Result<(String, Files)> {
    let path = path.filter(|_| holder == job.instance());
    let (files, flaw) = match path.map(|path| read_whole(path)) {
        Some(Ok(files)) => (files, None),
        other => (Default::default(), other.and_then(Files::err)),
    };
    let name = path.map(|path| path.display().to_string()).unwrap_or_default();
    let (name, flaw) = gather(job, &(name, flaw))?.swap_remove(holder.0);
    if let Some(flaw) = flaw {
        return Ok((name, Err(flaw)));
    }
    let [manifest, tensors] = files.map(|bytes| strings::broadcast(job, &bytes, holder));
    Ok((name, Ok([manifest?, tensors?])))
}

fn read_whole(path: &Path) -> Files {
    let read = |name| fs::read(path.join(name)).map_err(|error| format::damaged(name, &error));
    let (manifest, tensors) = (read(MANIFEST)?, read(TENSORS)?);
    format::check(&manifest, &tensors).map(|()| [manifest, tensors])
}

pub fn gather<T: Serialize + DeserializeOwned>(job: &Job, own: &T) -> Result<Vec<T>> {
    let garbled = |error: serde_json::Error| Error::Mismatch(format!("a peer's message: {error}"));
    let all = strings::all_gather(job, &serde_json::to_vec(own).map_err(garbled)?, job.instance())?;
    all.iter().map(|bytes| serde_json::from_slice(bytes).map_err(garbled)).collect()
}

fn differences(saved: &Fingerprint, present: &Fingerprint) -> Option<String> {
    let change = |(name, was): (&String, &String)| {
        let now = present.get(name).filter(|&now| now != was)?;
        Some(format!("{name} was {was}, and is {now}"))
    };
    Some(saved.iter().filter_map(change).collect::<Vec<_>>().join("; "))
        .filter(|all| !all.is_empty())
}
