//! Writes one job's record, from its start to its end.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs::{self, File};
use std::time::{Instant, SystemTime};
use std::{env, io, process};

use crate::files::{private_file, replace};
use crate::git;
use crate::log::Log;
use crate::metrics::{History, METRICS};
use crate::record::{JobEnding, Record, Stretch, VERSION};
use crate::secrets::Secrets;
use crate::store::{LOCK, RECORD, RecordDir, RecordStore};

const MAX_NAMES: usize = 1000;
const MAX_STRETCHES: usize = 200;
const MAX_CHECKSUMS: usize = 2000;
const MAX_REASONS: usize = 20;
/// A record of more than this makes the store check its size.
const LARGE_BYTES: u64 = 256 << 10;

/// The record of the job that this process launches.
pub struct Recorder {
    /// Changes reach the disk with [`save`](Self::save).
    pub record: Record,
    /// The time of the job's end, if that was before [`finish`](Self::finish).
    pub ended: Option<SystemTime>,
    store: RecordStore,
    entry: RecordDir,
    secrets: Secrets,
    history: History,
    /// The names that the program has reported itself.
    programs_metrics: HashSet<String>,
    start: Instant,
    _lock: File,
}

impl Recorder {
    /// Begins the record of `command`. `known` has what only the launcher knows.
    pub fn create(
        command: &[OsString],
        variables: &[(OsString, OsString)],
        known: Record,
    ) -> io::Result<(Self, Log)> {
        let (store, now) = (RecordStore::locate()?, SystemTime::now());
        let place = store.path().display().to_string();
        let with_path = |error: io::Error| io::Error::other(format!("{place}: {error}"));
        let entry = store.create(now).map_err(with_path)?;
        let text = |word: &OsString| word.to_string_lossy().into_owned();
        let all = env::vars_os().chain(variables.iter().cloned());
        let all = all.map(|(name, value)| (text(&name), text(&value)));
        let (secrets, command) = Secrets::find(all, &command.iter().map(text).collect::<Vec<_>>());
        let directory = env::current_dir().unwrap_or_default();
        let record = Record {
            version: VERSION,
            id: entry.id.clone(),
            command,
            variables: variables.iter().map(|(name, _)| text(name)).collect(),
            git_commit: git::commit(&directory),
            directory: directory.display().to_string(),
            pid: process::id(),
            started: humantime::format_rfc3339_millis(now).to_string(),
            ..known
        };
        let folder = entry.path.clone();
        let open = || {
            let lock = private_file(&entry.path.join(LOCK))?;
            // On a file system without flock, the only harm is that the job looks lost while it runs.
            let _ = lock.lock();
            Self::open(record, (store, entry), secrets, lock)
        };
        open().map_err(|error| {
            let _ = fs::remove_dir_all(folder);
            with_path(error)
        })
    }

    /// Goes on with the copy of a remote job's record. Returns `None` if another process has it.
    pub fn reopen(entry: RecordDir) -> io::Result<Option<(Self, Log)>> {
        let lock = private_file(&entry.path.join(LOCK))?;
        // Whoever asks whether the job is live holds the lock for a moment.
        while let Err(fs::TryLockError::WouldBlock) = lock.try_lock() {
            if entry.is_live() {
                return Ok(None);
            }
        }
        let record = Record { pid: process::id(), ..entry.read()? };
        Self::open(record, (RecordStore::locate()?, entry), Secrets::default(), lock).map(Some)
    }

    /// Its folder.
    pub fn entry(&self) -> &RecordDir {
        &self.entry
    }

    fn open(
        record: Record,
        (store, entry): (RecordStore, RecordDir),
        secrets: Secrets,
        lock: File,
    ) -> io::Result<(Self, Log)> {
        let log = Log::create(&entry.path, secrets.clone())?;
        let (history, start) = (History::new(entry.path.join(METRICS)), Instant::now());
        let recorder = Self {
            record,
            ended: None,
            store,
            entry,
            secrets,
            history,
            programs_metrics: HashSet::new(),
            start,
            _lock: lock,
        };
        recorder.save().map(|()| (recorder, log))
    }

    /// Writes the record as it is now.
    pub fn save(&self) -> io::Result<()> {
        replace(&self.entry.path.join(RECORD), &serde_json::to_vec_pretty(&self.record)?)
    }

    /// Adds one report of metrics, which came at `time`.
    pub fn add_metrics(
        &mut self,
        step: u64,
        time: Instant,
        mut values: Vec<(String, f64)>,
        is_automatic: bool,
    ) -> io::Result<()> {
        values.retain(|(name, _)| !(is_automatic && self.programs_metrics.contains(name)));
        if values.is_empty() {
            return Ok(());
        }
        for (name, value) in &values {
            if self.record.metrics.len() < MAX_NAMES || self.record.metrics.contains_key(name) {
                self.programs_metrics.extend((!is_automatic).then(|| name.clone()));
                self.record.metrics.insert(name.clone(), value.is_finite().then_some(*value));
            }
        }
        self.history.add(step, self.secs_at(time), &values, is_automatic)
    }

    /// Notes that an instance has been making steps since `time`.
    pub fn note_steps_since(&mut self, time: Instant) {
        self.record.start_up_secs = self.record.start_up_secs.or(Some(self.secs_at(time)));
    }

    /// With too many stretches, it joins the two neighbours that are shortest.
    pub fn add_stretch(&mut self, stretch: Stretch) {
        let all = &mut self.record.timeline;
        all.push(Stretch { secs: stretch.secs.map(|secs| (secs * 1e3).round() / 1e3), ..stretch });
        let joined = |at: usize| all[at..at + 2].iter().flat_map(|one| one.secs).sum::<f64>();
        let shortest = || (0..all.len() - 1).min_by(|&a, &b| joined(a).total_cmp(&joined(b)));
        if let Some(at) = (all.len() > MAX_STRETCHES).then(shortest).flatten() {
            let earlier = all.remove(at);
            all[at].secs.iter_mut().zip(earlier.secs).for_each(|(sum, more)| *sum += more);
        }
    }

    /// With too many checksums, it drops one of those that were taken before the least round steps.
    pub fn add_checksum(&mut self, step: u64, checksum: u32) {
        let all = &mut self.record.weights;
        if all.len() >= MAX_CHECKSUMS {
            let steps =
                all.keys().copied().filter(|step| step.trailing_ones() != step.count_ones());
            steps.min_by_key(|step| step.trailing_ones()).map(|step| all.remove(&step));
        }
        all.insert(step, checksum);
    }

    /// Adds a reason why another run may give other bits, unless it is known.
    pub fn add_not_repeatable(&mut self, reason: &str) {
        let (reason, reasons) = (self.secrets.redact(reason), &mut self.record.not_repeatable);
        if reasons.len() < MAX_REASONS && !reasons.contains(&reason) {
            reasons.push(reason);
        }
    }

    /// Completes the record, and prunes old ones.
    pub fn finish(&mut self, result: &str, code: u8, cause: Option<&str>) -> io::Result<()> {
        let ended = self.ended.unwrap_or_else(SystemTime::now);
        let started = humantime::parse_rfc3339(&self.record.started).unwrap_or(ended);
        self.record.ending = Some(JobEnding {
            result: result.into(),
            code,
            cause: cause.map(|cause| self.secrets.redact(cause)),
            ended: humantime::format_rfc3339_millis(ended).to_string(),
            secs: ended.duration_since(started).unwrap_or_default().as_millis() as f64 / 1000.0,
        });
        self.store.prune(self.entry.bytes() > LARGE_BYTES);
        self.save()
    }

    fn secs_at(&self, time: Instant) -> f64 {
        time.saturating_duration_since(self.start).as_millis() as f64 / 1000.0
    }
}
