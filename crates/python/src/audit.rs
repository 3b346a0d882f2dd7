//! What `--audit` tells the launcher, and needs to know to end the job.

use podrun_collective::{counters, report};
use podrun_layout::Instance;
use podrun_rendezvous::{AuditReport, Report};
use pyo3::prelude::*;

use crate::job::Job;

#[pyfunction]
pub fn report_audit(job: &Job) {
    report(&job.now(), Report::Audit(AuditReport::Begun));
}

#[pyfunction]
pub fn report_unexplained(job: &Job, cause: String) {
    report(&job.now(), Report::Audit(AuditReport::Unexplained(cause)));
}

#[pyfunction]
pub fn report_faulty(job: &Job, instance: usize, gpus: Vec<usize>, is_lasting: bool, what: String) {
    let instance = Instance(instance);
    report(&job.now(), Report::Audit(AuditReport::Faulty { instance, gpus, is_lasting, what }));
}

/// Whether this instance would save and stop after its step, if it were asked to.
#[pyfunction]
pub fn can_stop(job: &Job) -> bool {
    counters(&job.now()).can_stop()
}
