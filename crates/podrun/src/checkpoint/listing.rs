//! Tells podrun's checkpoints from whatever else a directory holds, by name and by content.
//!
//! Only a file that is not there counts as missing. Any other failure to read is an error.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::deletion::Label;
use super::format::{Flaw, MANIFEST, Manifest, Role, TENSORS};

/// The folder of an instance's copies is this and its number, as in PopRun's programs.
pub const COPY_PREFIX: &str = "rank";
/// The least number of digits in a checkpoint's name.
pub const STEP_DIGITS: usize = 9;

/// A checkpoint of podrun's, whole or damaged. It is equal on all who share its file system.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Candidate {
    pub step: u64,
    /// `None` if its manifest does not load.
    pub role: Option<Role>,
    /// Of its manifest, or else of its folder.
    pub modified: (i64, i64),
    pub inode: u64,
}

#[derive(Clone)]
pub struct Entry {
    pub candidate: Candidate,
    pub path: PathBuf,
}

impl Candidate {
    /// A folder `rankN` may be the directory of another run, whose checkpoints are no copies.
    pub fn may_be_copy(&self) -> bool {
        self.role.as_ref().is_none_or(|role| role.copy_of.is_some() || role.serial == 0)
    }
}

/// Names `path` in an error.
pub fn at(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

/// `None` if there is no such file.
pub fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    use ErrorKind::{IsADirectory, NotADirectory, NotFound};
    match result {
        Err(error) if matches!(error.kind(), NotFound | NotADirectory | IsADirectory) => Ok(None),
        other => other.map(Some),
    }
}

/// The names in `folder`. One that is not UTF-8 is nothing of podrun's, and is garbled.
pub fn names(folder: &Path) -> io::Result<Vec<String>> {
    let entries = if_present(fs::read_dir(folder)).map_err(at(folder))?.into_iter().flatten();
    let name = |entry: io::Result<fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into());
    entries.map(name).collect::<io::Result<_>>().map_err(at(folder))
}

fn number_after(prefix: &str, least_digits: usize, name: &str) -> Option<u64> {
    let digits = name.strip_prefix(prefix).filter(|digits| digits.len() >= least_digits)?;
    digits.bytes().all(|byte| byte.is_ascii_digit()).then(|| digits.parse().ok())?
}

/// The checkpoints directly in `folder`.
pub fn list(folder: &Path) -> io::Result<Vec<Entry>> {
    let entry = |name: String| {
        let step = number_after("step-", STEP_DIGITS, &name)?;
        inspect(&folder.join(name), Some(step)).transpose()
    };
    names(folder)?.into_iter().filter_map(entry).collect()
}

/// The instances' copies in `directory`.
pub fn list_copies(directory: &Path) -> io::Result<Vec<Entry>> {
    let mut all = Vec::new();
    for name in names(directory)? {
        if number_after(COPY_PREFIX, 1, &name).is_some() {
            let folder = directory.join(name);
            // Only a run's own directory has a label.
            let is_of_a_run = Label::read(&folder)?.is_some();
            let is_copy = |one: &Entry| match &one.candidate.role {
                Some(Role { copy_of: Some(_), .. }) => true,
                _ => !is_of_a_run && one.candidate.may_be_copy(),
            };
            all.extend(list(&folder)?.into_iter().filter(is_copy));
        }
    }
    Ok(all)
}

/// The checkpoint that `folder` itself is, under any name.
pub fn as_checkpoint(folder: &Path) -> io::Result<Option<Entry>> {
    let name = folder.file_name().unwrap_or_default().to_string_lossy();
    inspect(folder, number_after("step-", STEP_DIGITS, &name))
}

/// `None` if `folder` is not podrun's. One that has lost its manifest needs a `named_step`.
pub fn inspect(folder: &Path, named_step: Option<u64>) -> io::Result<Option<Entry>> {
    let path = folder.join(MANIFEST);
    let read = || {
        let (mut file, mut text) = (File::open(&path)?, Vec::new());
        file.read_to_end(&mut text)?;
        Ok((file.metadata()?, text))
    };
    let (metadata, text) = if_present(read()).map_err(at(&path))?.unzip();
    let text = text.unwrap_or_default();
    let (step, role) = match Manifest::parse(&text) {
        Ok(manifest) => (manifest.step, Some(manifest.role)),
        Err(Flaw::Newer(_)) => (named_step.unwrap_or(0), None),
        Err(Flaw::Damaged(_)) => match named_step {
            Some(step) if looks_like_ours(folder, &text)? => (step, None),
            _ => return Ok(None),
        },
    };
    let Some(of_folder) = if_present(folder.metadata()).map_err(at(folder))? else {
        return Ok(None);
    };
    let metadata = metadata.unwrap_or(of_folder);
    let (modified, inode) = ((metadata.mtime(), metadata.mtime_nsec()), metadata.ino());
    Ok(Some(Entry { candidate: Candidate { step, role, modified, inode }, path: folder.into() }))
}

/// Whether a folder with this `manifest`, which does not load, is a damaged checkpoint.
fn looks_like_ours(folder: &Path, manifest: &[u8]) -> io::Result<bool> {
    let has = |word: &[u8]| manifest.windows(word.len()).any(|window| window == word);
    if manifest.starts_with(br#"{"blake3":"#) || has(br#""tensors_blake3""#) {
        return Ok(true);
    }
    let is_another_programs = serde_json::from_slice::<serde_json::Map<_, _>>(manifest)
        .is_ok_and(|fields| !fields.is_empty() && !fields.contains_key("blake3"));
    let tensors = folder.join(TENSORS);
    let has_tensors = if_present(tensors.metadata()).map_err(at(&tensors))?.is_some();
    // A purge of a scratch disk removes old files, and leaves their folders.
    Ok((has_tensors && !is_another_programs) || (folder.is_dir() && names(folder)?.is_empty()))
}
