//! This process's one job, as the program sees it and as podrun's own code does.
//!
//! After a death, podrun's own code works with the *members* that are left, which count from 0. The
//! program's numbers stay.

use std::env;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use podrun_collective::counters;
use podrun_layout::{Instance, Shape, variables};
use podrun_rendezvous::{Phase, Report};
use pyo3::exceptions::{PyAttributeError, PyValueError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyRange};

use crate::error::exception;
use crate::group::{self, Group};
use crate::trainers::attempt;
use crate::waiting;

/// This instance's handle on its job, and the group of all instances. `podrun.init` returns it.
#[pyclass(frozen, extends = Group, module = "podrun")]
pub struct Job {
    present: Mutex<Arc<podrun::Job>>,
    /// `None` for podrun's own handle.
    lasting: Option<Place>,
}

#[derive(Clone, Copy)]
struct Place {
    instance: Instance,
    shape: Shape,
    local_rank: (usize, usize),
}

impl Place {
    fn of(job: &podrun::Job) -> Self {
        let (shape, local_rank) = (podrun::internal::shape(job), podrun::internal::local_rank(job));
        Self { instance: job.instance(), shape, local_rank }
    }

    /// A replacement is a job of one until it has its state.
    fn of_replacement() -> Option<Self> {
        let (instance, shape) = podrun::internal::launched_as()?;
        let number = |name| env::var(name).ok()?.parse().ok();
        let local_rank = number("LOCAL_RANK").zip(number("LOCAL_WORLD_SIZE"))?;
        Some(Self { instance, shape, local_rank })
    }
}

impl Job {
    fn new(py: Python<'_>, job: Arc<podrun::Job>, lasting: Option<Place>) -> PyResult<Py<Self>> {
        let everyone = Group::new(job.clone(), job.instance(), lasting.is_some());
        let own = Self { present: Mutex::new(job), lasting };
        Py::new(py, PyClassInitializer::from(everyone).add_subclass(own))
    }

    pub fn of_members(py: Python<'_>, job: Arc<podrun::Job>) -> PyResult<Py<Self>> {
        Self::new(py, job, None)
    }

    pub fn now(&self) -> Arc<podrun::Job> {
        Arc::clone(&self.present.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Returns the job that `handle` stood for until now.
    pub fn replace(handle: &Bound<'_, Self>, new: &Arc<podrun::Job>) -> Arc<podrun::Job> {
        handle.as_super().get().replace(new.clone(), new.instance());
        let mut present = handle.get().present.lock().unwrap_or_else(PoisonError::into_inner);
        std::mem::replace(&mut present, Arc::clone(new))
    }

    /// Only the first member sends it.
    pub fn report_once(&self, report: Report) {
        if self.instance() == 0 {
            podrun_collective::report(&self.now(), report);
        }
    }

    pub fn shape(&self) -> Shape {
        self.place().shape
    }

    fn place(&self) -> Place {
        self.lasting.unwrap_or_else(|| Place::of(&self.now()))
    }
}

#[pymethods]
impl Job {
    /// This process's number.
    #[getter]
    fn instance(&self) -> usize {
        self.place().instance.0
    }

    /// Processes in the job.
    #[getter]
    fn num_instances(&self) -> usize {
        self.shape().num_instances
    }

    /// Copies of the model in the job.
    #[getter]
    fn num_replicas(&self) -> usize {
        self.shape().num_replicas
    }

    /// The range of the replicas that this instance runs.
    #[getter]
    fn replicas<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyRange>> {
        range(py, self.shape().replicas_of(self.place().instance))
    }

    /// GPUs, or shares of the cores, that each replica has.
    #[getter]
    fn devices_per_replica(&self) -> usize {
        self.shape().devices_per_replica
    }

    /// Compute threads of each replica: 1, unless the user chose.
    #[getter]
    fn threads_per_replica(&self) -> usize {
        self.shape().threads()
    }

    /// Adds named numbers, such as `loss=0.3`, to the job's record. Those of instance 0 are kept.
    #[pyo3(signature = (**metrics))]
    fn report(&self, py: Python<'_>, metrics: Option<&Bound<'_, PyDict>>) -> PyResult<()> {
        let items = metrics.map(|metrics| metrics.items().extract()).transpose()?;
        report_at(py, self, counters(&self.now()).step(), items.unwrap_or_default(), false)
    }

    /// Names our word for one of torchrun's.
    fn __getattr__(&self, name: &str) -> PyResult<()> {
        let fix = match name {
            "rank" | "global_rank" | "process_index" => "; podrun's word is `instance`",
            "world_size" | "size" | "num_processes" => "; podrun's word is `num_instances`",
            "local_rank" | "device" => {
                "; `Replicas` places the model by itself, and the variable LOCAL_RANK is set as under torchrun"
            }
            "is_main_process" => "; write `job.instance == 0`",
            _ => "",
        };
        Err(PyAttributeError::new_err(format!("a Job has no attribute '{name}'{fix}")))
    }

    fn __repr__(&self) -> String {
        let replicas: Vec<_> = self.shape().replicas_of(self.place().instance).collect();
        let (instance, instances, all) =
            (self.instance(), self.num_instances(), self.num_replicas());
        let own = podrun_layout::ranges::named("replica", &replicas);
        format!("<podrun.Job: instance {instance} of {instances}, with {own} of {all}>")
    }
}

#[pyfunction]
pub fn report_at(
    py: Python<'_>,
    job: &Job,
    step: u64,
    metrics: Vec<(String, f64)>,
    is_automatic: bool,
) -> PyResult<()> {
    // A replacement is instance 0 of its own job.
    if job.instance() > 0 && job.now().instance() == Instance(0) {
        return Ok(());
    }
    let named: Vec<_> = metrics.iter().map(|(name, value)| (&**name, *value)).collect();
    py.detach(|| podrun::internal::report_at(&job.now(), step, &named, is_automatic))
        .map_err(exception)
}

/// The rank, world size and local rank that an external launcher has set. It joins no job.
#[pyfunction]
pub fn bare_place() -> PyResult<(usize, usize, usize)> {
    let rank = podrun::internal::external_rank().map_err(exception)?;
    Ok(rank.map_or((0, 1, 0), |rank| (rank.instance.0, rank.instances, rank.local_rank)))
}

/// This instance's rank among those on its machine, and their number.
#[pyfunction]
pub fn local_place(job: &Job) -> (usize, usize) {
    job.place().local_rank
}

/// A replica's share, in bytes, of its instance's limit or else of the host's memory.
#[pyfunction]
pub fn replica_memory(job: &Job) -> u64 {
    let limit = env::var(variables::MEMORY_LIMIT).ok().and_then(|bytes| bytes.parse().ok());
    let of_host = || podrun_devices::memory::usable_bytes() / local_place(job).1 as u64;
    limit.unwrap_or_else(of_host) / job.now().replicas().len() as u64
}

/// An MLPerf log line. `details` is the JSON of a value and its metadata.
#[pyfunction]
pub fn mlperf_line(
    py: Python<'_>,
    job: &Job,
    key: &str,
    details: &str,
) -> PyResult<Option<String>> {
    let (value, metadata) = serde_json::from_str(details)
        .map_err(|error| PyValueError::new_err(format!("cannot log {key}: {error}")))?;
    waiting::collective(py, None, || {
        podrun::internal::mlperf::line(&job.now(), key, value, metadata)
    })
}

/// It is 0, for any, unless the job has a range of ports.
#[pyfunction]
pub fn free_port() -> PyResult<u16> {
    Ok(podrun_collective::free_port()?)
}

#[pyfunction]
pub fn count_step(job: &Job) {
    counters(&job.now()).count_step();
}

/// Takes a phase's number, and returns that of the one that has ended.
#[pyfunction]
pub fn enter_phase(job: &Job, phase: usize) -> usize {
    counters(&job.now()).enter(Phase::ALL[phase % Phase::ALL.len()]) as usize
}

/// The steps that are complete, with those before a resume.
#[pyfunction]
pub fn steps_done(job: &Job) -> u64 {
    counters(&job.now()).step()
}

#[pyfunction]
pub fn report_weights(job: &Job, checksum: u32) {
    job.report_once(Report::Weights(steps_done(job), checksum));
}

#[pyfunction]
pub fn count_loading(job: &Job, nanos: u64) {
    counters(&job.now()).count_loading(Duration::from_nanos(nanos));
}

#[pyfunction]
pub fn report_software(job: &Job, name: String, version: String) {
    job.report_once(Report::Software(name, version));
}

/// Adds to the run record why another run may give other bits.
#[pyfunction]
pub fn report_not_repeatable(job: &Job, reason: &str) {
    podrun_collective::report(&job.now(), Report::not_repeatable(reason));
}

#[pyfunction]
pub fn report_sharded(job: &Job) {
    podrun_collective::report(&job.now(), Report::Sharded);
}

#[pyfunction]
pub fn report_memory_advice(job: &Job, advice: String) {
    podrun_collective::report(&job.now(), Report::MemoryAdvice(advice));
}

/// Asks for a last step and a save for `signal`. Returns whether that had been asked before.
#[pyfunction]
pub fn request_stop(job: &Job, signal: i32) -> bool {
    let was_asked = counters(&job.now()).stop_request() != 0;
    counters(&job.now()).request_stop(signal);
    was_asked
}

pub fn range(py: Python<'_>, range: std::ops::Range<usize>) -> PyResult<Bound<'_, PyRange>> {
    PyRange::new(py, range.start as isize, range.end as isize)
}

/// Joins the job that `podrun run`, `mpirun`, `srun` or `torchrun` started. Later calls return the
/// same job.
///
/// Without a launcher the job is one instance. Unless `podrun run` has set it, `num_replicas` is
/// the number of replicas in the job (by default, one for each instance).
#[pyfunction]
#[pyo3(signature = (num_replicas = None))]
pub fn init(py: Python<'_>, num_replicas: Option<i64>) -> PyResult<&'static Py<Job>> {
    static JOB: PyOnceLock<Py<Job>> = PyOnceLock::new();
    let negative = |_| PyValueError::new_err("num_replicas is negative; give at least 1");
    let wanted = num_replicas.map(usize::try_from).transpose().map_err(negative)?;
    let job = JOB.get_or_try_init(py, || {
        let job = Arc::new(waiting::wait(py, || {
            wanted.map_or_else(podrun::init, podrun::init_with_replicas)
        })?);
        waiting::forbid_calls_after_fork(py)?;
        let of_replacement = attempt()?.is_replacement.then(Place::of_replacement).flatten();
        group::set_is_absent(of_replacement.is_some());
        let place = of_replacement.unwrap_or_else(|| Place::of(&job));
        Job::new(py, job, Some(place))
    })?;
    match (wanted, job.get().num_replicas()) {
        (Some(wanted), present) if wanted != present => Err(PyValueError::new_err(format!(
            "the job has begun with num_replicas={present}, and cannot change to {wanted}; \
             give the number in the first call of `init`"
        ))),
        _ => Ok(job),
    }
}

/// The handle for podrun's own calls.
#[pyfunction]
pub fn members(py: Python<'_>) -> PyResult<&'static Py<Job>> {
    static MEMBERS: PyOnceLock<Py<Job>> = PyOnceLock::new();
    MEMBERS.get_or_try_init(py, || Job::of_members(py, init(py, None)?.get().now()))
}
