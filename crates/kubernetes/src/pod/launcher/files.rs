//! Reads the launcher's run record, and joins it to that of the launchers before it.

use std::io::{self, Write};

use podrun_record::{LogReader, Record, RecordDir, RecordStore};

use super::state::Pod;
use crate::lock;
use crate::messages::{Channel, RecordFiles};

fn entry() -> Option<RecordDir> {
    RecordStore::locate().ok()?.entries().into_iter().next()
}

pub(super) fn record(pod: &Pod) -> Option<Record> {
    let (own, earlier) = (entry().and_then(|entry| entry.read().ok()), lock(&pod.earlier).clone());
    let Some(earlier) = earlier else { return own };
    let Some(own) = own else { return Some(earlier) };
    Some(Record {
        restarts: earlier.restarts + own.restarts,
        recoveries: [earlier.recoveries, own.recoveries].concat(),
        resizes: [earlier.resizes, own.resizes].concat(),
        metrics: earlier.metrics.into_iter().chain(own.metrics).collect(),
        weights: earlier.weights.into_iter().chain(own.weights).collect(),
        timeline: [earlier.timeline, own.timeline].concat(),
        start_up_secs: earlier.start_up_secs.or(own.start_up_secs),
        checkpoint: own.checkpoint.or(earlier.checkpoint),
        ..own
    })
}

pub(super) fn record_text(pod: &Pod) -> Option<String> {
    serde_json::to_string(&record(pod)?).ok()
}

pub(super) fn read(pod: &Pod) -> RecordFiles {
    RecordFiles {
        record: record_text(pod),
        metrics: entry().and_then(|entry| entry.history_text()),
    }
}

/// Follows the launcher's log.
#[derive(Default)]
pub(super) struct LogTail(Option<LogReader>);

impl LogTail {
    pub fn pass_on(&mut self, pod: &Pod) {
        let mut lines = Vec::new();
        self.0 = self.0.take().or_else(|| entry()?.log().ok());
        self.0.as_mut().map(|log| log.copy_to(&mut lines));
        if !lines.is_empty() {
            add_to_log(pod, &lines);
        }
    }
}

/// The pod's own output is the log too, for `kubectl logs`, and for a client that comes too late.
pub(super) fn add_to_log(pod: &Pod, lines: &[u8]) {
    let _ = io::stdout().write_all(lines);
    pod.change(|state| state.push(Channel::Log, lines));
}
