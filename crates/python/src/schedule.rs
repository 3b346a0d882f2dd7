//! A step's schedule as plain data, for adapters that carry it out on a device.

use podrun::{Accumulation, Instance, Replica};
use podrun_layout::Shape;
use pyo3::prelude::*;
use pyo3::types::PyRange;

use crate::job::{Job, range};

/// The plan of one step of a job.
#[pyclass(frozen, module = "podrun._native")]
pub struct Schedule {
    pub schedule: podrun_collective::Schedule,
    pub shape: Shape,
    own: Vec<Replica>,
}

#[pymethods]
impl Schedule {
    #[new]
    #[pyo3(signature = (job, num_micro_batches, is_exact = true))]
    fn new(job: &Job, num_micro_batches: usize, is_exact: bool) -> Self {
        let job = job.now();
        let schedule = podrun_collective::Schedule {
            micro_batches: num_micro_batches,
            replicas: job.num_replicas(),
            accumulation: if is_exact { Accumulation::Exact } else { Accumulation::Plain },
        };
        Self { schedule, shape: podrun::internal::shape(&job), own: job.replicas().collect() }
    }

    #[getter]
    fn num_micro_batches(&self) -> usize {
        self.schedule.micro_batches
    }

    /// The micro-batches of each of this instance's replicas.
    fn shares<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyRange>>> {
        self.own.iter().map(|&replica| range(py, self.schedule.share(replica))).collect()
    }

    /// For each of this instance's replicas, the slot and the merges of each micro-batch.
    fn additions(&self) -> Vec<Vec<(usize, usize)>> {
        let of_replica = |&replica: &Replica| {
            let additions = self.schedule.additions(replica).into_iter();
            additions.map(|addition| (addition.slot, addition.merges)).collect()
        };
        self.own.iter().map(of_replica).collect()
    }

    /// For each part of the job, in order: its instance, and the merges that follow it.
    fn parts(&self) -> Vec<(usize, usize)> {
        let mut holder = Instance(0);
        let part = |part: podrun_collective::Part| {
            while !self.shape.replicas_of(holder).contains(&part.replica.0) {
                holder.0 += 1;
            }
            (holder.0, part.merges)
        };
        self.schedule.parts().into_iter().map(part).collect()
    }

    /// The merges after each micro-batch, for one who adds up all of them in their order.
    fn merges_in_order(&self) -> Vec<usize> {
        let alone = podrun_collective::Schedule { replicas: 1, ..self.schedule };
        alone.additions(Replica(0)).into_iter().map(|addition| addition.merges).collect()
    }

    fn cost_note(&self) -> Option<String> {
        self.schedule.cost_note()
    }
}
