//! Uses every released name with its types spelled out. A change that this file must follow needs
//! its upgrade step in `CHANGELOG.md`.

use std::fmt::Debug;
use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use podrun::{
    Accumulation, Batch, BatchSize, CheckpointOptions, Checkpoints, DataOrder, Element, Error,
    Every, Float, GradientSums, Group, Instance, Job, Metric, Op, Replica, Result, SharedBuffer,
    State, Step, Sums, Total, bf16, f16,
};

#[test]
fn the_types_keep_their_traits() {
    fn shared<T: Send + Sync + Debug>() {}
    fn value<T: Copy + PartialEq + Send + Sync + Debug>() {}
    fn element<T: Element>() {}
    fn float<T: Float>() {}
    fn error<T: std::error::Error + Clone + Send + Sync + 'static>() {}
    shared::<(Job, Group, Metric, State, Batch, DataOrder, CheckpointOptions, Checkpoints)>();
    shared::<(GradientSums<f32>, Step<'_, f32>, Sums<'_, f32>, SharedBuffer<f32>)>();
    value::<(Accumulation, BatchSize, Every, Instance, Op, Replica, Total)>();
    let _ = [element::<f16>, element::<bf16>, float::<f32>, float::<f64>, error::<Error>];
    let _ = [element::<i8>, element::<i16>, element::<i32>, element::<i64>];
    let _ = [element::<u8>, element::<u16>, element::<u32>, element::<u64>];
}

#[test]
fn the_job_and_its_collectives() -> Result<()> {
    let _: fn() -> Result<Job> = podrun::init;
    let job: Job = podrun::init_with_replicas(2)?;
    let counts: [usize; 4] = [
        job.num_instances(),
        job.num_replicas(),
        job.devices_per_replica(),
        job.threads_per_replica(),
    ];
    assert_eq!(counts, [1, 2, 1, 1]);
    assert!(job.replicas().eq([Replica(0), Replica(1)]));
    job.report(&[("loss", job.loading(|| 0.5))])?;

    let group: Group = job.subgroup(&[job.instance()])?.unwrap();
    assert_eq!(group.members(), [Instance(0)]);
    let mut buffer: SharedBuffer<f32> = group.shared_buffer(2)?;
    for op in [Op::Sum, Op::Mean, Op::Min, Op::Max] {
        group.all_reduce(&mut buffer, op)?;
    }
    let block: Range<usize> = group.reduce_scatter(&mut buffer, Op::Sum)?;
    group.broadcast(&mut buffer[block], Instance(0))?;
    group.all_gather(&[1.0, 2.0], &mut buffer)?;
    assert_eq!(*buffer, [1.0, 2.0]);
    group.barrier()
}

#[test]
fn a_step() -> Result<()> {
    let job = podrun::init()?;
    let order = DataOrder::new(10, BatchSize { global: 4, micro: 2 }, 7)?.unshuffled();
    let last: u64 = order.steps_per_epoch() - 1;
    let batch: Batch = order.batch(last);
    let _: u64 = batch.seed(0);
    assert_eq!(batch.num_samples(), Batch::in_order(2, 1)?.num_samples());

    for accumulation in [Accumulation::Exact, Accumulation::Plain] {
        let mut sums: GradientSums<f32> =
            job.gradient_sums(&[1], order.max_micro_batches(), accumulation)?;
        let (step, metric): (Step<'_, f32>, _) =
            (sums.begin(batch.num_micro_batches())?, Metric::new());
        job.for_each_micro_batch(batch.num_micro_batches(), |_: Replica, index: usize| {
            metric.add(3.0, 2);
            step.contribute(index, 0, Some(&[batch.samples(index).sum::<usize>() as f32]))
        })?;
        let sums: Sums<'_, f32> = step.finish()?;
        assert_eq!(sums.get(0), Some(&[17.0][..]));
        let total: Total = metric.total(&job)?;
        assert_eq!((total.sum, total.count, total.mean()), (3.0, 2, 1.5));
    }
    Ok(())
}

#[test]
fn checkpoints() -> Result<()> {
    let (job, folder) = (podrun::init()?, tempfile::tempdir().unwrap());
    let options = CheckpointOptions::default()
        .every(Every::Time(Duration::MAX))
        .every(Every::Fraction { steps: 3, saves: 2 })
        .every(Every::Steps(1))
        .keep(1)
        .on_all_instances(false)
        .catch_signals(false)
        .start_from(folder.path())
        .setting("version", 1)
        .data_order(&DataOrder::new(1, BatchSize { global: 1, micro: 1 }, 0)?);
    let state = || {
        let mut state = State::new();
        state.set_tensor("weights", &[1], &[0.5f32])?;
        state.set_value("best", 3).map(|()| state)
    };
    let open = |path: &Path| Checkpoints::open(&job, path, options.clone());
    let (mut checkpoints, _) = open(folder.path())?;
    checkpoints.after_step(state)?;
    checkpoints.wait()?;
    checkpoints.save(state)?;
    drop(checkpoints);

    let (checkpoints, saved): (Checkpoints, Option<State>) = open(folder.path())?;
    let saved = saved.unwrap();
    assert_eq!(saved.tensor::<f32>("weights", &[1])?, [0.5]);
    assert_eq!((checkpoints.step(), saved.value("best")?), (1u64, 3));
    Ok(())
}

#[test]
fn errors() {
    let is_ours = |error| match error {
        Error::InvalidArgument(_) => true,
        Error::Mismatch(_) | Error::Setup(_) | Error::Checkpoint(_) => false,
        Error::PeerLost { instance: Instance(_), message: _, .. } => false,
        Error::Stopped { step: 0u64, signal: 0i32, .. } => false,
        _ => false,
    };
    assert!(is_ours(podrun::init_with_replicas(0).unwrap_err()));
}
