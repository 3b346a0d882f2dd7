//! Sums the gradients of a step's micro-batches, across replicas and instances, by the schedule.
//!
//! This is a bucketed all-reduce that overlaps with the backward pass. Each replica accumulates its
//! micro-batches in its own *slots* in shared memory. The gradients are cut into *buckets*, which
//! are assigned round-robin to the replicas, and each replica sums its buckets over all slots (a
//! reduce-scatter). A host has one copy of the result, so no all-gather is needed inside it.

mod inter_host_reduce;
mod progress_thread;
mod step;

use std::fmt;
use std::ops::{Div, Range};
use std::sync::Arc;

use podrun_layout::{Instance, Replica, Shape};

pub use self::step::Step;
use crate::call::{self, Call, CallKind};
use crate::element::Float;
use crate::error::Result;
use crate::group::{Group, reject};
use crate::inter_host;
use crate::schedule::{Accumulation, MAX_MICRO_BATCHES, Schedule};
use crate::shm::{Channel, GradientStore, StoreLayout};

/// Sets up the sums for parameters of the given lengths. All instances of `everyone` call it alike.
/// `longest` is the schedule of the longest step, over the replicas of `shape`. A replica's slots
/// from `usual_slots` up take no memory until a gradient reaches them.
#[track_caller]
pub fn gradient_sums<T: Float>(
    everyone: &Group,
    shape: Shape,
    parameter_lens: &[usize],
    longest: Schedule,
    usual_slots: Option<usize>,
) -> Result<GradientReducer<T>> {
    let Schedule { micro_batches, replicas, accumulation } = longest;
    assert!(replicas == shape.num_replicas && everyone.members().len() == shape.num_instances);
    let settings = [micro_batches, replicas, usize::from(accumulation == Accumulation::Exact)];
    let digest = call::digest(settings.iter().chain(parameter_lens).map(|&word| word as u64));
    let total = parameter_lens.iter().fold(0, |total: usize, &len| total.saturating_add(len));
    let channel = &everyone.channel;
    let mut exchange =
        channel.begin(Call::new::<T>(CallKind::GradientSums { digest }, total), 0)?;

    if !(1..=MAX_MICRO_BATCHES).contains(&micro_batches) {
        let why = format!("a step has 1 to {MAX_MICRO_BATCHES} micro-batches, not {micro_batches}");
        return reject(exchange, why);
    }
    let local = replicas_of(shape, &channel.members);
    let (slots, spans_hosts) = (longest.slot_bound(), channel.span.is_some());
    let Some(layout) = StoreLayout::new(parameter_lens, local.len(), slots, spans_hosts) else {
        return reject(exchange, format!("the limit is {} elements", StoreLayout::MAX_ELEMENTS));
    };
    inter_host::barrier(&mut exchange)?;
    let id = exchange.unique_id();
    let store = Arc::new(GradientStore::open(channel, id, layout)?);

    for replica in shape.replicas_of(channel.endpoint.instance) {
        let slots = longest.additions(Replica(replica)).into_iter().map(|one| one.slot + 1).max();
        let slots = slots.unwrap_or(0).min(usual_slots.unwrap_or(usize::MAX));
        store.use_huge_pages(Replica(replica - local.start), slots);
    }
    Ok(GradientReducer { channel: Arc::clone(channel), id, shape, longest, store, steps_begun: 0 })
}

/// The replicas of `instances`, which are consecutive.
fn replicas_of(shape: Shape, instances: &[Instance]) -> Range<usize> {
    shape.replicas_of(instances[0]).start..shape.replicas_of(instances[instances.len() - 1]).end
}

/// The buffers in which one model's gradients are summed, step after step.
pub struct GradientReducer<T> {
    channel: Arc<Channel>,
    id: u64,
    shape: Shape,
    longest: Schedule,
    store: Arc<GradientStore<T>>,
    steps_begun: u64,
}

impl<T> fmt::Debug for GradientReducer<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("GradientSums").finish_non_exhaustive()
    }
}

impl<T: Float> GradientReducer<T> {
    /// Opens a step of `num_micro_batches`, counted over the whole job. It does not wait.
    ///
    /// Every instance opens every step, even if no micro-batch falls to it. It makes no other
    /// collective call until [`Step::finish`].
    #[track_caller]
    pub fn begin(&mut self, num_micro_batches: usize) -> Result<Step<'_, T>> {
        Step::begin(self, num_micro_batches)
    }
}

/// A step's gradients, summed over all its micro-batches. The same bits on every instance.
pub struct Sums<'a, T> {
    store: &'a GradientStore<T>,
    has_gradient: Vec<bool>,
}

impl<T> fmt::Debug for Sums<'_, T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Sums").finish_non_exhaustive()
    }
}

impl<T: Float> Sums<'_, T> {
    /// The sum for `parameter`, or `None` if no micro-batch had a gradient for it.
    ///
    /// # Panics
    /// If there is no such parameter. `None` would pass for an unused one, which is never trained.
    pub fn get(&self, parameter: usize) -> Option<&[T]> {
        self.has_gradient[parameter].then(|| self.store.result(parameter))
    }
}

/// Fills `output` with the sum for `parameter`, over `divisor`. `None` if there is no such sum.
pub fn divide<T: Float + Div<Output = T>>(
    sums: &Sums<'_, T>,
    parameter: usize,
    divisor: T,
    output: &mut [T],
) -> Option<()> {
    sums.get(parameter)
        .map(|values| sums.store.write_mode().map(output, values, |sum| sum / divisor))
}
