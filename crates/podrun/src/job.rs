//! This process's view of its job.

use std::fmt;
use std::ops::Deref;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use podrun_collective::{Accumulation, Error, Float, Group, Messenger, Result, Schedule};
use podrun_layout::{Instance, Replica, Shape, limits, variables};
use podrun_log::debug;
use podrun_rendezvous::Phase;
use podrun_rendezvous::{AttemptInfo, Purpose, Report, Seat, Wish};

use crate::environment::{self, Launched};
use crate::{GradientSums, external, replicas};

/// This many metrics fit in one message to the agent.
const METRICS_PER_REPORT: usize = 100;
const MAX_METRIC_NAME_BYTES: usize = 100;

/// Joins the job that `podrun run`, `mpirun`, `srun` or `torchrun` started. Without a launcher,
/// makes a job of one instance with one replica.
///
/// It waits for the other instances only under those other launchers, and where MPI is the
/// transport.
pub fn init() -> Result<Job> {
    Job::new(None)
}

/// Like [`init`], but the job has `num_replicas` replicas. Under a `podrun run` that was given
/// another number, it is an error.
pub fn init_with_replicas(num_replicas: usize) -> Result<Job> {
    Job::new(Some(num_replicas))
}

/// A job of one, whatever has started this process.
pub(crate) fn alone() -> Result<Job> {
    Job::without_podrun(None, None)
}

/// One instance's handle on its job. It has the collectives of [`Group`], over all instances.
///
/// The instance leaves the job when this and all that was made from it are dropped.
pub struct Job {
    everyone: Arc<Group>,
    messenger: Arc<Mutex<Option<Arc<Messenger>>>>,
    instance: Instance,
    pub(crate) shape: Shape,
    pub(crate) local_rank: (usize, usize),
    /// The generation of a group that was formed after a death.
    pub(crate) generation: Option<usize>,
}

impl Job {
    fn new(num_replicas: Option<usize>) -> Result<Self> {
        let Some(Launched { address, instance, shape }) = environment::read()? else {
            return Self::without_podrun(external::external_rank()?, num_replicas);
        };
        if let Some(wanted) = num_replicas.filter(|&wanted| wanted != shape.num_replicas) {
            return Err(Error::InvalidArgument(format!(
                "the program asks for {wanted} replicas, and the job has {}; \
                 run it with `--num-replicas {wanted}`, or leave the number out of the program",
                shape.num_replicas
            )));
        }
        podrun_log::init(format_args!("instance {instance}"));
        debug!("joining through the agent: {shape:?}");
        if AttemptInfo::of_this_process().is_ok_and(|attempt| attempt.is_replacement) {
            let alone = podrun_collective::join_as_replacement(&address, instance)?;
            let num_replicas = shape.replicas_of(instance).len();
            let shape = Shape { num_instances: 1, num_replicas, ..shape };
            return Ok(Self::of(alone, Instance(0), shape, (0, 1)));
        }
        let everyone = podrun_collective::join(&address, instance, shape.num_instances)?;
        Ok(Self::of_agent(everyone, instance, shape))
    }

    fn of_agent(everyone: Group, instance: Instance, shape: Shape) -> Self {
        let here = podrun_collective::local_instances(&everyone);
        debug!("joined, with the instances {here:?} on this host");
        Self::of(everyone, instance, shape, (instance.0 - here.start, here.len()))
    }

    fn without_podrun(
        started: Option<external::ExternalRank>,
        num_replicas: Option<usize>,
    ) -> Result<Self> {
        let (instance, num_instances) =
            started.as_ref().map_or((Instance(0), 1), |one| (one.instance, one.instances));
        let num_replicas = num_replicas.unwrap_or(num_instances);
        let most = limits::REPLICAS.min(num_instances * limits::DEVICES_PER_HOST);
        if !(num_instances..=most).contains(&num_replicas) {
            return Err(Error::InvalidArgument(format!(
                "a job cannot have {num_replicas} replicas here; give a number from \
                 {num_instances} to {most}"
            )));
        }
        podrun_log::init(format_args!("instance {instance}"));
        debug!("joining without an agent: {num_instances} instances, {num_replicas} replicas");
        let (everyone, here) = match started {
            Some(started) => {
                podrun_collective::join_external(&(started.bootstrap)()?, instance, num_instances)?
            }
            None => (podrun_collective::alone()?, vec![instance]),
        };
        let (devices_per_replica, threads_per_replica) = (1, None);
        let shape = Shape { num_instances, num_replicas, devices_per_replica, threads_per_replica };
        let local_rank = (here.partition_point(|&other| other < instance), here.len());
        Ok(Self::of(everyone, instance, shape, local_rank))
    }

    fn of(everyone: Group, instance: Instance, shape: Shape, local_rank: (usize, usize)) -> Self {
        Self {
            everyone: Arc::new(everyone),
            messenger: Arc::default(),
            instance,
            shape,
            local_rank,
            generation: None,
        }
    }

    pub(crate) fn share(&self) -> Self {
        Self {
            everyone: Arc::clone(&self.everyone),
            messenger: Arc::clone(&self.messenger),
            ..*self
        }
    }

    /// This process's number.
    pub fn instance(&self) -> Instance {
        self.instance
    }

    /// Processes in the job.
    pub fn num_instances(&self) -> usize {
        self.shape.num_instances
    }

    /// Copies of the model in the job.
    pub fn num_replicas(&self) -> usize {
        self.shape.num_replicas
    }

    /// The replicas that this instance runs: a contiguous block.
    pub fn replicas(&self) -> impl ExactSizeIterator<Item = Replica> + Clone + use<> {
        self.shape.replicas_of(self.instance).map(Replica)
    }

    /// GPUs, or shares of the cores, that each replica has.
    pub fn devices_per_replica(&self) -> usize {
        self.shape.devices_per_replica
    }

    /// How many threads a replica's own kernels should use. It is 1 unless the user chose, and
    /// never follows the layout, because most kernels' order of additions depends on it.
    pub fn threads_per_replica(&self) -> usize {
        self.shape.threads()
    }

    /// Calls `work` for those of `num_micro_batches` that fall to this instance. Its replicas run
    /// at once, on a thread each, and each takes its share in ascending order.
    ///
    /// After an error the replicas start nothing more, and the lowest replica's error is returned.
    /// A collective call inside `work` is an error.
    pub fn for_each_micro_batch<E: Send>(
        &self,
        num_micro_batches: usize,
        work: impl Fn(Replica, usize) -> Result<(), E> + Sync,
    ) -> Result<(), E> {
        let schedule = self.schedule(num_micro_batches, Accumulation::Exact);
        replicas::run(self.replicas().map(|replica| (replica, schedule.share(replica))), &work)
    }

    /// Sets up the summing of gradients, for steps of up to `max_micro_batches`. A collective call.
    #[track_caller]
    pub fn gradient_sums<T: Float>(
        &self,
        parameter_lens: &[usize],
        max_micro_batches: usize,
        accumulation: Accumulation,
    ) -> Result<GradientSums<T>> {
        if variables::text(variables::SHARD).is_some() {
            let why = "--shard is for PyTorch, and cannot split a Rust program's state; drop it";
            return Err(Error::InvalidArgument(why.into()));
        }
        if variables::text(variables::AUDIT).is_some() {
            let why = "--audit cannot make a Rust program compute a micro-batch again; drop it";
            return Err(Error::InvalidArgument(why.into()));
        }
        let longest = self.schedule(max_micro_batches, accumulation);
        let sums =
            podrun_collective::gradient_sums(self, self.shape, parameter_lens, longest, None)?;
        if self.instance == Instance(0)
            && let Some(note) = longest.cost_note()
        {
            eprintln!("podrun: note: {note}");
        }
        Ok(GradientSums::new(sums, self.share()))
    }

    /// Adds named values, such as a loss, to the job's record, with the present step. Only those of
    /// instance 0 are kept. A name has up to 100 bytes.
    pub fn report(&self, metrics: &[(&str, f64)]) -> Result<()> {
        report_at(self, podrun_collective::counters(self).step(), metrics, false)
    }

    /// Calls `load`, and counts its time as time spent on data in the job's record.
    pub fn loading<T>(&self, load: impl FnOnce() -> T) -> T {
        let counters = podrun_collective::counters(self);
        let (before, start, loaded) = (counters.enter(Phase::Data), Instant::now(), load());
        counters.count_loading(start.elapsed());
        counters.enter(if before == Phase::Compute { before } else { Phase::Other });
        loaded
    }

    fn schedule(&self, micro_batches: usize, accumulation: Accumulation) -> Schedule {
        Schedule { micro_batches, replicas: self.shape.num_replicas, accumulation }
    }
}

/// [`Job::report`], for a program that counts its steps itself. An automatic metric is podrun's
/// own, and gives way to the program's of the same name.
pub fn report_at(job: &Job, step: u64, metrics: &[(&str, f64)], is_automatic: bool) -> Result<()> {
    if let Some((name, _)) = metrics.iter().find(|(name, _)| name.len() > MAX_METRIC_NAME_BYTES) {
        return Err(Error::InvalidArgument(format!(
            "the metric {name:?} has a name of over {MAX_METRIC_NAME_BYTES} bytes; shorten it"
        )));
    }
    for some in metrics.chunks(METRICS_PER_REPORT).filter(|_| job.instance == Instance(0)) {
        let values = some.iter().map(|&(name, value)| (name.to_owned(), value)).collect();
        podrun_collective::report(job, Report::Metrics(step, values, is_automatic));
    }
    Ok(())
}

/// Waits until the launcher has formed a new group, which is a job of its members alone. Returns
/// `None` if it forms none.
pub fn regroup(job: &Job, wish: Wish) -> Result<Option<(Job, Purpose)>> {
    debug!("waiting for a new group: {wish:?}");
    Ok(podrun_collective::regroup(job, wish)?.map(|(everyone, seat)| {
        debug!("got {seat:?}");
        let Seat { instance, num_instances, num_replicas, generation, purpose } = seat;
        let shape = Shape { num_instances, num_replicas, ..job.shape };
        (Job { generation: Some(generation), ..Job::of_agent(everyone, instance, shape) }, purpose)
    }))
}

/// The instance's one messenger, which starts when it is first asked for.
pub fn messenger(job: &Job) -> Result<Arc<Messenger>> {
    let mut own = job.messenger.lock().unwrap_or_else(PoisonError::into_inner);
    let found = own.take().map_or_else(|| Messenger::new(job).map(Arc::new), Ok)?;
    Ok(Arc::clone(own.insert(found)))
}

impl fmt::Debug for Job {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("Job");
        fields.field("instance", &self.instance).field("shape", &self.shape).finish_non_exhaustive()
    }
}

impl Deref for Job {
    type Target = Group;

    fn deref(&self) -> &Group {
        &self.everyone
    }
}
