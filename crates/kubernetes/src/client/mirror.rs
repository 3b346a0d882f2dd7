//! The job's run record on the user's machine, which is a copy of the launcher's.

use std::io;

use podrun_protocol::JobResult;
use podrun_record::{Log, Record, RecordDir, Recorder};
use serde::{Deserialize, Serialize};

use super::objects::Objects;
use crate::messages::{Channel, JobOrder, Position, RecordFiles};

/// What a later follower needs. It lies in the record's folder until the job has ended.
#[derive(Serialize, Deserialize)]
pub(crate) struct Remote {
    pub objects: Objects,
    pub position: Position,
    /// The length of the metrics that earlier launchers' pods have reported.
    earlier_metrics: usize,
}

impl Remote {
    pub fn of(entry: &RecordDir) -> Option<Self> {
        serde_json::from_slice(&entry.remote()?).ok()
    }
}

pub(crate) struct Mirror {
    recorder: Recorder,
    log: Log,
    pub remote: Remote,
    /// Whether the launcher has ended its own record, and so has logged the cause.
    has_ending: bool,
}

/// Returns `theirs`, with what only this machine knows of the job.
pub(crate) fn merged(ours: &Record, theirs: Record) -> Record {
    let Record { id, name, command, variables, directory, git_commit, host, pid, started, .. } =
        ours.clone();
    Record {
        id,
        name,
        command,
        variables,
        directory,
        git_commit,
        host,
        pid,
        started,
        socket: None,
        resize_socket: None,
        profile_socket: None,
        ending: None,
        ..theirs
    }
}

impl Mirror {
    pub fn create(job: &JobOrder, objects: Objects) -> io::Result<Self> {
        let (program, name) = (&job.program, job.name.clone());
        let known = Record { name, host: podrun_net::host_name(), ..Record::default() };
        let (recorder, log) = Recorder::create(&program.words(), &program.variables, known)?;
        let remote = Remote { objects, position: Position::default(), earlier_metrics: 0 };
        let mirror = Self { recorder, log, remote, has_ending: false };
        mirror.save_remote().map(|()| mirror)
    }

    /// Returns `None` if another process follows the job, or has seen its end.
    pub fn reopen(entry: RecordDir) -> io::Result<Option<Self>> {
        let Some((recorder, log)) = Recorder::reopen(entry)? else { return Ok(None) };
        let remote = Remote::of(recorder.entry());
        Ok(remote.map(|remote| Self { recorder, log, remote, has_ending: false }))
    }

    pub fn id(&self) -> &str {
        &self.recorder.record.id
    }

    fn save_remote(&self) -> io::Result<()> {
        self.recorder.entry().set_remote(Some(&serde_json::to_vec(&self.remote)?))
    }

    /// A new launcher's pod counts its bytes and its metrics from the start.
    pub fn meet(&mut self, pod: u64) -> io::Result<()> {
        if pod != self.remote.position.pod {
            self.remote.position = Position { pod, offsets: [0; 3] };
            self.remote.earlier_metrics =
                self.recorder.entry().history_text().map_or(0, |it| it.len());
        }
        self.save_remote()
    }

    /// `bytes` end at the offset `end`, and may overlap with what the log has, or leave a gap.
    pub fn add_to_log(&mut self, bytes: &[u8], end: u64) -> io::Result<()> {
        let had = std::mem::replace(&mut self.remote.position.offsets[Channel::Log as usize], end);
        let missing = end.saturating_sub(had) as usize;
        if missing > bytes.len() {
            self.log
                .write(b"podrun: note: older lines were dropped while this machine was away\n")?;
        }
        self.log
            .append(&bytes[bytes.len().saturating_sub(missing)..])
            .and_then(|()| self.save_remote())
    }

    pub fn update(&mut self, RecordFiles { record, metrics }: &RecordFiles) -> io::Result<()> {
        if let Some(new) = metrics {
            let all = self.recorder.entry().history_text().unwrap_or_default();
            let earlier = all.get(..self.remote.earlier_metrics).unwrap_or_default();
            self.recorder.entry().set_history_text(&format!("{earlier}{new}"))?;
        }
        let Some(theirs) = record else { return Ok(()) };
        let theirs: Record = serde_json::from_str(theirs)?;
        self.has_ending = theirs.ending.is_some();
        self.recorder.ended =
            theirs.ending.as_ref().and_then(|it| humantime::parse_rfc3339(&it.ended).ok());
        self.recorder.record = merged(&self.recorder.record, theirs);
        self.recorder.save()
    }

    pub fn finish(&mut self, ended: &JobResult) -> io::Result<()> {
        if let (Err(error), false) = (&ended.result, self.has_ending) {
            self.log.write(error.report().as_bytes())?;
        }
        let (code, cause) = ended.code_and_cause();
        self.recorder.finish(ended.word(), code, cause)?;
        self.recorder.entry().set_remote(None)
    }
}
