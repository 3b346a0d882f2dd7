//! Kills the orphans of jobs on a partition whose launcher and agent were killed together.

use std::iter::successors;

use podrun_process::Handle;
use procfs::process::{Process, all_processes};
use rustix::process::{Pid, Signal, geteuid};

/// This variable holds the partition's id, in every process of a job on it.
pub(crate) const VARIABLE: &str = "PODRUN_PARTITION_ID";

/// Returns how many it has killed. Hold the partition's claim, so that no live job is on it.
pub(super) fn kill_orphans(partition: &str) -> usize {
    let parent = |process: &Process| Process::new(process.stat().ok()?.ppid).ok();
    // We may ourselves have been started from a shell that a job has left.
    let ours: Vec<_> = successors(Process::myself().ok(), parent).map(|one| one.pid).collect();
    let kill_if_marked = |process: Process| {
        let is_candidate =
            !ours.contains(&process.pid) && process.uid().ok()? == geteuid().as_raw();
        is_candidate.then_some(())?;
        // The handle is opened first, so that the signal cannot reach a later process with this id.
        let handle = Handle::open(Pid::from_raw(process.pid)?).ok()?;
        let mut variables = process.environ().ok()?;
        variables.remove(std::ffi::OsStr::new(VARIABLE)).filter(|id| id == partition)?;
        handle.signal(Signal::KILL).ok()
    };
    all_processes().into_iter().flatten().flatten().filter_map(kill_if_marked).count()
}
