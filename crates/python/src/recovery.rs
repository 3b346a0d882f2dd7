//! The new groups after a death, and what the launcher is told of a recovery.

use podrun_rendezvous::{GroupNews, Purpose, Report, Wish};
use pyo3::prelude::*;

use crate::job::{Job, init, members};
use crate::trainers::attempt;
use crate::{group, waiting};

type Answer = PyResult<Option<(Py<Job>, &'static str)>>;

fn regroup(py: Python<'_>, wish: Wish) -> Answer {
    let present = members(py)?.get().now();
    let Some((job, purpose)) = waiting::wait(py, || podrun::internal::regroup(&present, wish))?
    else {
        return Ok(None);
    };
    let purpose = match purpose {
        Purpose::Save => "save",
        Purpose::Train => "train",
        Purpose::Await => "await",
        Purpose::Whole => "whole",
    };
    Ok(Some((Job::of_members(py, job.into())?, purpose)))
}

/// Waits for a new group after a failed call. Returns it and its purpose, unless there is none.
#[pyfunction]
pub fn ask_to_recover(
    py: Python<'_>,
    position: u64,
    error: &str,
    obstacle: Option<&str>,
) -> Answer {
    let (error, obstacle) = (Report::cut(error), obstacle.map(Report::cut));
    regroup(py, Wish::Recover { position, error, obstacle })
}

#[pyfunction]
pub fn ask_to_admit(py: Python<'_>, position: u64) -> Answer {
    regroup(py, Wish::Admit { position })
}

#[pyfunction]
pub fn ask_to_join(py: Python<'_>) -> Answer {
    regroup(py, Wish::Join)
}

/// Makes podrun's own calls go to `group` from now on, and the program's too if that is whole.
#[pyfunction]
pub fn move_to(py: Python<'_>, group: &Job) -> PyResult<()> {
    let (new, of_program) = (group.now(), init(py, None)?.bind(py));
    let old = Job::replace(members(py)?.bind(py), &new);
    py.detach(|| podrun_collective::leave(&old));
    if new.num_instances() == of_program.get().shape().num_instances {
        Job::replace(of_program, &new);
        group::set_is_absent(false);
    }
    Ok(())
}

/// Fails the calls in which others wait for this instance in `group`.
#[pyfunction]
pub fn leave(py: Python<'_>, group: &Job) {
    let group = group.now();
    py.detach(|| podrun_collective::leave(&group));
}

#[pyfunction]
pub fn is_replacement() -> PyResult<bool> {
    Ok(attempt()?.is_replacement)
}

#[pyfunction]
pub fn is_first_program(job: &Job) -> bool {
    podrun_collective::program_number(&job.now()) <= 1
}

#[pyfunction]
pub fn are_replacements_ready(job: &Job) -> bool {
    podrun_collective::counters(&job.now()).was_told(GroupNews::Ready)
}

#[pyfunction]
pub fn report_can_regroup(job: &Job, can: bool) {
    job.report_once(Report::CanRegroup(can));
}

#[pyfunction]
pub fn report_first_step(job: &Job, step: u64) {
    job.report_once(Report::FirstStep(step));
}

#[pyfunction]
pub fn report_obstacle(job: &Job, why: &str) {
    podrun_collective::report(&job.now(), Report::Obstacle(Report::cut(why)));
}

/// Takes the step that the survivors have saved, or else why there is none.
#[pyfunction]
pub fn report_last_save(job: &Job, outcome: &Bound<'_, PyAny>) {
    let outcome = outcome.extract().map_err(|_: PyErr| Report::cut(&outcome.to_string()));
    podrun_collective::report(&job.now(), Report::LastSave(outcome));
}
