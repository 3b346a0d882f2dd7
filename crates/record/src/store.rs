//! The folder of all records: where it is, finding a job in it, and keeping it small.

use std::collections::HashSet;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{env, iter};

use crate::files::{from_versioned, private_file, read_json, replace};
use crate::log::LogReader;
use crate::metrics::{METRICS, MetricsLine};
use crate::record::{Record, VERSION};

pub(crate) const RECORD: &str = "record.json";
pub(crate) const LOCK: &str = "lock";
/// An empty file that marks the record of a sweep's trial.
const TRIAL: &str = "trial";
/// Where the job runs, while that is elsewhere. Its content is not public.
const REMOTE: &str = "remote";
const MAX_RECORDS: usize = 1000;
/// Pruning starts this far above the limit, so that few jobs pay for it.
const SLACK: usize = 50;
const MAX_BYTES: u64 = 1 << 30;

/// One user's records.
pub struct RecordStore(PathBuf);

/// One job's folder.
pub struct RecordDir {
    /// The job's name.
    pub id: String,
    /// The folder's path.
    pub path: PathBuf,
}

/// Where podrun keeps its state: `PODRUN_HOME`, or else in the XDG state directory.
pub fn home() -> io::Result<PathBuf> {
    let set = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let state = || set("XDG_STATE_HOME").or_else(|| Some(env::home_dir()?.join(".local/state")));
    let home = set("PODRUN_HOME").or_else(|| Some(state()?.join("podrun")));
    std::path::absolute(home.ok_or_else(|| io::Error::other("there is no home directory"))?)
}

impl RecordStore {
    /// The store in [`home`].
    pub fn locate() -> io::Result<Self> {
        Ok(Self(home()?.join("runs")))
    }

    /// The store in `folder`.
    pub fn at(folder: PathBuf) -> Self {
        Self(folder)
    }

    /// The folder.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// The entry with this id, which need not exist.
    pub fn entry(&self, id: &str) -> RecordDir {
        RecordDir { id: id.into(), path: self.0.join(id) }
    }

    /// All entries, the newest first.
    pub fn entries(&self) -> Vec<RecordDir> {
        let entry = |entry: fs::DirEntry| {
            let id = entry.file_name().into_string().ok().filter(|name| is_id(name))?;
            Some(RecordDir { id, path: entry.path() })
        };
        let found = fs::read_dir(&self.0).into_iter().flatten().flatten();
        let mut entries: Vec<_> = found.filter_map(entry).collect();
        entries.sort_unstable_by(|a, b| b.id.cmp(&a.id));
        entries
    }

    pub(crate) fn create(&self, start: SystemTime) -> io::Result<RecordDir> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.0)?;
        let times = iter::successors(Some(start), |time| Some(*time + Duration::from_millis(1)));
        for time in times {
            let stamp = humantime::format_rfc3339_millis(time).to_string();
            let id = stamp.replace(['-', ':', 'Z'], "").replace(['T', '.'], "-");
            let path = self.0.join(&id);
            match DirBuilder::new().mode(0o700).create(&path) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                created => return created.map(|()| RecordDir { id, path }),
            }
        }
        unreachable!("times have no end")
    }

    /// Removes the oldest records that are not live. Trials and other jobs have separate limits.
    /// Adding up sizes is slow, so `by_size` is set only after a job with a large record.
    pub(crate) fn prune(&self, by_size: bool) {
        let is_due = |entries: &Vec<RecordDir>| by_size || entries.len() > MAX_RECORDS + SLACK;
        let Some(all) = Some(self.entries()).filter(is_due) else { return };
        let (trials, others) = all.into_iter().partition(|entry| entry.path.join(TRIAL).exists());
        for entries in [trials, others].into_iter().filter(is_due) {
            let mut bytes = 0;
            for (count, entry) in entries.iter().enumerate() {
                bytes += entry.bytes();
                if (count >= MAX_RECORDS || bytes > MAX_BYTES)
                    && !entry.is_live()
                    && entry.remote().is_none()
                {
                    let _ = fs::remove_dir_all(&entry.path);
                }
            }
        }
    }
}

/// Whether `name` is an id such as `20260131-235959-999`. Nothing else in the folder is ours.
fn is_id(name: &str) -> bool {
    let lens = name.split('-').map(|part| part.bytes().take_while(u8::is_ascii_digit).count());
    name.len() == 19 && lens.eq([8, 6, 3])
}

impl RecordDir {
    /// Its record, as last written.
    pub fn read(&self) -> io::Result<Record> {
        from_versioned(serde_json::from_slice(&read_json(&self.path.join(RECORD))?)?, VERSION)
    }

    /// Whether the job's launcher is alive. The kernel releases its flock however it exits.
    pub fn is_live(&self) -> bool {
        let is_held =
            |lock: File| matches!(lock.try_lock_shared(), Err(fs::TryLockError::WouldBlock));
        File::open(self.path.join(LOCK)).is_ok_and(is_held)
    }

    /// Its log, from the oldest line that is kept.
    pub fn log(&self) -> io::Result<LogReader> {
        LogReader::open(&self.path)
    }

    /// Copies its record and its metrics, without its log.
    pub fn copy_to(&self, store: &RecordStore) -> io::Result<()> {
        let copy = store.entry(&self.id).path;
        fs::create_dir_all(&copy)?;
        let mut present =
            [RECORD, METRICS].into_iter().filter(|name| self.path.join(name).exists());
        present.try_for_each(|name| fs::copy(self.path.join(name), copy.join(name)).map(drop))
    }

    /// The metrics that the job has reported, in order. A name that the program has used has none
    /// of podrun's automatic values.
    pub fn history(&self) -> Vec<MetricsLine> {
        let bytes = read_json(&self.path.join(METRICS)).unwrap_or_default();
        let lines = bytes.split(|&byte| byte == b'\n');
        let mut all: Vec<MetricsLine> =
            lines.filter_map(|line| serde_json::from_slice(line).ok()).collect();
        let of_program = all.iter().filter(|line| !line.automatic);
        let taken: HashSet<_> = of_program.flat_map(|line| line.metrics.keys().cloned()).collect();
        for line in all.iter_mut().filter(|line| line.automatic) {
            line.metrics.retain(|name, _| !taken.contains(name));
        }
        all
    }

    /// The text of [`history`](Self::history).
    pub fn history_text(&self) -> Option<String> {
        fs::read_to_string(self.path.join(METRICS)).ok()
    }

    /// Replaces that, in the copy of a record.
    pub fn set_history_text(&self, text: &str) -> io::Result<()> {
        replace(&self.path.join(METRICS), text.as_bytes())
    }

    /// What leads to a job that runs on without this machine, until its end is recorded.
    pub fn remote(&self) -> Option<Vec<u8>> {
        fs::read(self.path.join(REMOTE)).ok()
    }

    /// Replaces or removes that.
    pub fn set_remote(&self, content: Option<&[u8]>) -> io::Result<()> {
        let path = self.path.join(REMOTE);
        content.map_or_else(|| fs::remove_file(&path), |content| replace(&path, content))
    }

    /// Marks this as the record of a trial, so that it only ever evicts other trials' records.
    pub fn mark_as_trial(&self) -> io::Result<()> {
        private_file(&self.path.join(TRIAL)).map(drop)
    }

    pub(crate) fn bytes(&self) -> u64 {
        let files = fs::read_dir(&self.path).into_iter().flatten().flatten();
        files.filter_map(|file| Some(file.metadata().ok()?.len())).sum()
    }
}
