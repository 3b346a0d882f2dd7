//! Measures what each failure costs a job that goes on, for its record.

use std::time::Instant;

use podrun_record::Recovery;

use super::record::RecordWriter;
use crate::supervision::failure::Failure;

#[derive(Default)]
pub(super) struct Recoveries {
    /// When the failure was noticed for which no recovery has begun yet.
    noticed: Option<Instant>,
    /// When the failure of each recovery was noticed, in the record's order.
    times: Vec<Instant>,
}

impl Recoveries {
    pub fn note_failure(&mut self) {
        self.noticed.get_or_insert_with(Instant::now);
    }

    /// The attempt has ended for a resize, which is no failure.
    pub fn forget_failure(&mut self) {
        self.noticed = None;
    }

    pub fn begin(&mut self, record: &RecordWriter, failure: &Failure, is_in_place: bool) {
        self.times.push(self.noticed.take().unwrap_or_else(Instant::now));
        let (cause, step) = (failure.error.cause.clone(), failure.at.as_ref().map(|at| at.step));
        record.add_recovery(Recovery { cause, step, is_in_place, ..Recovery::default() });
    }

    pub fn note_first_step(&self, record: &RecordWriter, step: u64) {
        self.complete(record, move |recovery, secs| {
            if recovery.secs.is_none() {
                let again = recovery.step.map(|last| (last + 1).saturating_sub(step));
                let again = if recovery.is_in_place { Some(0) } else { again };
                (recovery.secs, recovery.steps_again) = (Some(secs), again);
            }
        });
    }

    /// All instances are there again.
    pub fn note_whole(&self, record: &RecordWriter) {
        self.complete(record, |recovery, secs| {
            recovery.secs_to_join = recovery.secs_to_join.or(recovery.is_in_place.then_some(secs));
        });
    }

    fn complete(
        &self,
        record: &RecordWriter,
        change: impl Fn(&mut Recovery, f64) + Send + 'static,
    ) {
        let secs = |time: &Instant| time.elapsed().as_millis() as f64 / 1000.0;
        let all: Vec<_> = self.times.iter().map(secs).collect();
        record.change_recoveries(move |recoveries| {
            recoveries.iter_mut().zip(all).for_each(|(recovery, secs)| change(recovery, secs));
        });
    }
}
