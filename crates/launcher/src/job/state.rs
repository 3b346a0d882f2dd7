//! What a job keeps from one attempt to the next.

use std::collections::HashSet;
use std::time::Instant;

use podrun_console as console;
use podrun_rendezvous::AttemptInfo;

use super::audit::Audit;
use super::record::RecordWriter;
use super::recoveries::Recoveries;
use super::resizes::Resizes;
use crate::inbox::Inbox;
use crate::output::stdin::StdinForwarder;
use crate::spec::JobSpec;
use crate::supervision::restarts::Restarts;

pub(super) struct JobState {
    pub spec: JobSpec,
    pub record: RecordWriter,
    pub restarts: Restarts,
    pub recoveries: Recoveries,
    pub resizes: Resizes,
    pub attempt: AttemptInfo,
    pub inbox: Inbox,
    pub stdin: StdinForwarder,
    /// When the time limit is reached.
    pub deadline: Option<Instant>,
    /// For each listed host, whether the last attempt lost it or did without it.
    pub lost: Vec<bool>,
    pub has_warned_of_mpi: bool,
    /// Whether an adapter has made the program's framework exact.
    pub has_adapter: bool,
    pub is_sharded: bool,
    /// Whether the program has said that a new start would not go on from its save.
    pub cannot_resume: bool,
    /// Whether the last attempt has ended since a scheduler took a host away, which it will replace.
    pub was_evicted: bool,
    pub audit: Audit,
    /// What the program says would help if it runs out of memory.
    pub memory_advice: Option<String>,
    /// What a plan has warned of, which a restart does not repeat.
    pub warned: HashSet<String>,
}

impl JobState {
    /// Whether a new start would go on from a checkpoint.
    pub fn can_resume(&self) -> bool {
        let AttemptInfo { saved_steps, saved_paths, .. } = &self.attempt;
        !(self.cannot_resume || (saved_steps.is_empty() && saved_paths.is_empty()))
    }

    /// Prints `lines` and logs them. They bypass the printer, so they may cut into an open line.
    pub fn print(&self, lines: &str) {
        self.record.log.write(lines);
        console::print(lines);
    }

    pub fn print_warnings(&mut self) {
        for warning in self.spec.warnings.as_mut().map(std::mem::take).unwrap_or_default() {
            self.print(&format!("podrun: warning: {warning}\n"));
        }
    }
}
