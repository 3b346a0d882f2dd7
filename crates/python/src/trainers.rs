//! What the adapters of other frameworks' trainers tell the launcher, and learn from it.

use std::path::PathBuf;

use podrun_collective::{counters, program_number, report};
use podrun_rendezvous::{AttemptInfo, Report};
use pyo3::prelude::*;

use crate::error::Error;
use crate::job::Job;

pub fn attempt() -> PyResult<AttemptInfo> {
    AttemptInfo::of_this_process().map_err(Error::new_err)
}

/// The instances of the job's first attempt, or 0 under another launcher.
#[pyfunction]
pub fn first_instances() -> PyResult<usize> {
    Ok(attempt()?.first_instances)
}

/// A name that this program has in all attempts of its job, and whether this one is a restart.
#[pyfunction]
pub fn program_identity(job: &Job) -> PyResult<(String, bool)> {
    let AttemptInfo { job: id, generation, .. } = attempt()?;
    Ok((format!("{id}-{}", program_number(&job.now())), generation > 0))
}

/// The newest checkpoint that earlier attempts saved in that training.
#[pyfunction]
pub fn saved_path(training: u64) -> PyResult<Option<String>> {
    Ok(attempt()?.saved_paths.remove(&training))
}

#[pyfunction]
pub fn report_saved_path(job: &Job, training: u64, path: String) {
    report(&job.now(), Report::SavedByFramework { training, path });
}

/// Refuses a directory for checkpoints that would vanish with its pod on Kubernetes.
#[pyfunction]
pub fn check_outlasts_pod(directory: PathBuf) -> PyResult<()> {
    podrun::internal::check_outlasts_pod(&directory)
        .map_err(|error| Error::new_err(error.to_string()))
}

#[pyfunction]
pub fn report_exact(job: &Job) {
    report(&job.now(), Report::Exact);
}

#[pyfunction]
pub fn report_cannot_resume(job: &Job) {
    report(&job.now(), Report::CannotResume);
}

#[pyfunction]
pub fn set_step(job: &Job, step: u64, steps_made: u64) {
    counters(&job.now()).set_step(step, steps_made);
}

#[pyfunction]
pub fn set_can_stop(job: &Job, can_stop: bool) {
    counters(&job.now()).set_can_stop(can_stop);
}

/// The signal for which this instance has been asked to save and stop, or 0.
#[pyfunction]
pub fn stop_request(job: &Job) -> i32 {
    counters(&job.now()).stop_request()
}

#[pyfunction]
pub fn set_stopped_by(job: &Job, signal: i32) {
    counters(&job.now()).request_stop(0);
    counters(&job.now()).set_stopped_by(signal);
}
