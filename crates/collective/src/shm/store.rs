//! The shared memory of gradient sums: every replica's slots, and one result for the whole host.
//!
//! Replicas accumulate directly in here, so partial sums are never copied to be sent. Each slot,
//! and the result, is a *flat buffer*: one copy of the gradients, with the parameters laid end to
//! end. A *bucket* is a range of elements in the flat buffers.
//!
//! In a step, a replica writes a parameter's slots until it *publishes* the parameter. Once all
//! have published all that a bucket covers, its owner combines their parts into the result. The
//! step's closing round then separates that from the reading of the result and from the next step.
//! In a job that spans hosts, each stripe reads its share of what is published, and writes that of
//! the result.
//!
//! Replicas are counted from the host's first.
#![allow(unsafe_code, reason = "lends out slots under the protocol above")]

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU64};

use podrun_layout::Replica;
use podrun_rendezvous::mapping::{Atomic, Mapping};
use smallvec::SmallVec;

use super::channel::Channel;
use crate::element::{Float, Op};
use crate::error::Result;
use crate::kernel::{Task, Term, Values, WriteMode};
use crate::schedule::{Addition, Part};

/// Parameters start on whole kernel blocks.
const ALIGN: usize = 64;
const BUCKET_LENS: (usize, usize) = (1 << 10, 1 << 16);

/// The offsets of everything in the store.
pub(crate) struct StoreLayout {
    /// Each parameter's range in a flat buffer.
    pub parameters: Vec<Range<usize>>,
    /// Between hosts, a number for each parameter follows, which is 0 if it has no gradient.
    flags: Option<Range<usize>>,
    replicas: usize,
    slots: usize,
    pub flat_len: usize,
    bucket_len: usize,
}

impl StoreLayout {
    /// The most elements that the parameters may have together.
    pub const MAX_ELEMENTS: usize = 1 << 36;

    /// `None` if there are too many elements.
    pub fn new(lens: &[usize], replicas: usize, slots: usize, spans_hosts: bool) -> Option<Self> {
        let total = lens.iter().try_fold(0, |total: usize, &len| total.checked_add(len));
        total.filter(|&total| total <= Self::MAX_ELEMENTS)?;
        let mut flat_len = 0;
        let mut place = |&len: &usize| {
            let start = flat_len;
            flat_len += len.next_multiple_of(ALIGN);
            start..start + len
        };
        let parameters = lens.iter().map(&mut place).collect();
        let flags = spans_hosts.then(|| place(&lens.len()));
        let even = flat_len.div_ceil(replicas).next_multiple_of(ALIGN);
        let bucket_len = even.clamp(BUCKET_LENS.0, BUCKET_LENS.1);
        Some(Self { parameters, flags, replicas, slots, flat_len, bucket_len })
    }

    fn buckets(&self) -> usize {
        self.flat_len.div_ceil(self.bucket_len)
    }

    /// How many parameters start before `end`.
    fn parameters_before(&self, end: usize) -> usize {
        self.parameters.partition_point(|parameter| parameter.start < end)
    }

    fn bucket(&self, bucket: usize) -> Range<usize> {
        bucket * self.bucket_len..self.flat_len.min((bucket + 1) * self.bucket_len)
    }

    /// The offset of a replica's [`Published`], which is followed by one flag for each parameter.
    fn status(&self, replica: Replica) -> usize {
        replica.0 * (size_of::<Published>() + self.parameters.len().next_multiple_of(128))
    }

    /// The offset of an element. Flat buffer 0 is the result.
    fn offset<T>(&self, buffer: usize, element: usize) -> usize {
        let elements = buffer.saturating_mul(self.flat_len + ALIGN).saturating_add(element);
        elements.saturating_mul(size_of::<T>()).saturating_add(self.status(Replica(self.replicas)))
    }

    fn buffer(&self, replica: Replica, slot: usize) -> usize {
        1 + replica.0 * self.slots + slot
    }
}

#[repr(C, align(128))]
struct Published {
    /// The step's number times (parameters + 1), plus the parameters published in it.
    count: AtomicU64,
    micro_batches: AtomicU64,
}

// SAFETY: all its fields are atomic integers.
unsafe impl Atomic for Published {}

/// Identifies a step. It includes the step's length, so that instances which disagree on that never
/// read each other's slots.
#[derive(Clone, Copy)]
pub(crate) struct StepId {
    pub number: u64,
    pub micro_batches: usize,
}

pub(crate) struct GradientStore<T> {
    pub layout: StoreLayout,
    mapping: Mapping,
    element: PhantomData<T>,
}

impl<T: Float> GradientStore<T> {
    pub fn open(channel: &Channel, id: u64, layout: StoreLayout) -> Result<Self> {
        let bytes = layout.offset::<T>(layout.buffer(Replica(layout.replicas), 0), 0);
        let mapping = channel.endpoint.map(id, bytes, &channel.members)?;
        Ok(Self { layout, mapping, element: PhantomData })
    }

    /// The writers of `replicas` for `step`.
    ///
    /// `&mut` proves that no other step and no result of this process is alive. The caller holds
    /// the `CallGuard`, has closed the previous step, and names only replicas of this instance.
    pub fn writers(
        self: &mut Arc<Self>,
        step: StepId,
        replicas: Range<usize>,
    ) -> (&Arc<Self>, Vec<SlotWriter<'_, T>>) {
        assert!(Arc::get_mut(self).is_some(), "the last step's reader is alive");
        let store = &*self;
        let writer = |replica| {
            let replica = Replica(replica);
            store.flags(replica).iter().for_each(|flag| flag.store(0, Relaxed));
            store.published(replica).micro_batches.store(step.micro_batches as u64, Relaxed);
            let (filled, next_bucket) = (vec![0; store.layout.parameters.len()], replica.0);
            let mut writer = SlotWriter { store, step, replica, filled, published: 0, next_bucket };
            writer.publish(0);
            writer
        };
        (store, replicas.map(writer).collect())
    }

    /// Gives huge pages to the first `slots` of `replica`, and for the first replica to the result.
    /// The others take no memory unless a step uses them.
    pub fn use_huge_pages(&self, replica: Replica, slots: usize) {
        let start = |buffer| self.layout.offset::<T>(buffer, 0);
        let first = if replica.0 == 0 { 0 } else { self.layout.buffer(replica, 0) };
        self.mapping.use_huge_pages(start(first)..start(self.layout.buffer(replica, slots)));
    }

    /// For a job that spans hosts, where no writer combines. An instance takes it once in a step,
    /// with its own `number`. All give the same `width` of a stripe, and the same `period`.
    pub fn stripe_reader(
        self: &Arc<Self>,
        step: StepId,
        number: usize,
        width: usize,
        period: usize,
    ) -> StripeReader<T> {
        let stripe = number * width..(number + 1) * width;
        StripeReader { store: Arc::clone(self), step, stripe, period, ready: None }
    }

    /// Whether `replica` has published its first `parameters` in `step`.
    pub fn has_published(&self, replica: Replica, step: StepId, parameters: usize) -> bool {
        let published = self.published(replica);
        published.count.load(Acquire) >= self.count(step, parameters)
            && published.micro_batches.load(Relaxed) == step.micro_batches as u64
    }

    /// Whether any replica had a gradient for `parameter`, once all have published it. Between
    /// hosts, it is only for use after the closing round of a step that has micro-batches.
    pub fn has_gradient(&self, parameter: usize) -> bool {
        if let Some(flags) = &self.layout.flags {
            return bytemuck::bytes_of(&self.of_result(flags)[parameter]).iter().any(|&it| it != 0);
        }
        let flag = |replica| self.flags(Replica(replica))[parameter].load(Relaxed) != 0;
        (0..self.layout.replicas).any(flag)
    }

    /// The sum for `parameter`. Only for use after a step's closing round.
    pub fn result(&self, parameter: usize) -> &[T] {
        self.of_result(&self.layout.parameters[parameter])
    }

    fn of_result(&self, place: &Range<usize>) -> &[T] {
        // SAFETY: the result is next written when all replicas, ours too, have begun another step.
        // That takes `writers`, and so the end of this borrow.
        unsafe { self.mapping.slice(self.layout.offset::<T>(0, place.start), place.len()) }
    }

    /// How to write a whole flat buffer.
    pub fn write_mode(&self) -> WriteMode {
        WriteMode::for_bytes(self.layout.flat_len * size_of::<T>())
    }

    fn have_all_published(&self, step: StepId, parameters: usize) -> bool {
        (0..self.layout.replicas).all(|one| self.has_published(Replica(one), step, parameters))
    }

    fn count(&self, step: StepId, parameters: usize) -> u64 {
        step.number * (self.layout.parameters.len() as u64 + 1) + parameters as u64
    }

    fn published(&self, replica: Replica) -> &Published {
        &self.mapping.atomics(self.layout.status(replica), 1)[0]
    }

    fn flags(&self, replica: Replica) -> &[AtomicU8] {
        let offset = self.layout.status(replica) + size_of::<Published>();
        self.mapping.atomics(offset, self.layout.parameters.len())
    }
}

/// What one replica may write in one step: its slots, and its buckets of the result.
pub(crate) struct SlotWriter<'a, T> {
    store: &'a GradientStore<T>,
    step: StepId,
    replica: Replica,
    /// For each parameter, a bit for each slot that holds a value. The others are never touched.
    filled: Vec<u64>,
    published: usize,
    /// Buckets are assigned round-robin to the replicas.
    next_bucket: usize,
}

/// The right to read what all have published in a step, and to write one stripe of the result.
pub(crate) struct StripeReader<T> {
    store: Arc<GradientStore<T>>,
    step: StepId,
    /// The stripe is this range of every `period` elements.
    stripe: Range<usize>,
    period: usize,
    /// The end of the range that all have published.
    ready: Option<usize>,
}

impl<T: Float> StripeReader<T> {
    /// Extends the readable range to `end` if all have published so far. Returns whether they have.
    pub fn extend_to(&mut self, end: usize) -> bool {
        let layout = &self.store.layout;
        let is_ready = self.store.have_all_published(self.step, layout.parameters_before(end));
        self.ready = self.ready.max(is_ready.then_some(end.min(layout.flat_len)));
        is_ready
    }

    /// A range of the stripe: in each of `slots`, and in the result.
    pub fn lend(
        &mut self,
        slots: &[(Replica, usize)],
        range: Range<usize>,
    ) -> (SmallVec<[Values<'_, T>; 8]>, &mut [T]) {
        let (GradientStore { layout, mapping, .. }, start) =
            (&*self.store, range.start % self.period);
        assert!(self.stripe.start <= start && start + range.len() <= self.stripe.end);
        assert!(Some(range.end) <= self.ready);
        let term = |&(replica, slot): &(Replica, usize)| {
            assert!(replica.0 < layout.replicas && slot < layout.slots);
            let offset = layout.offset::<T>(layout.buffer(replica, slot), range.start);
            // SAFETY: it is published, so nobody writes it until the step is closed.
            Values::Input(unsafe { mapping.slice(offset, range.len()) })
        };
        // SAFETY: no writer combines in such a job, and the other instances have other stripes. All
        // have begun this step, so none still reads the last step's result.
        let result = unsafe { mapping.slice_mut(layout.offset::<T>(0, range.start), range.len()) };
        (slots.iter().map(term).collect(), result)
    }
}

impl<T: Float> SlotWriter<'_, T> {
    /// Carries out `addition` for one parameter that is not yet published.
    pub fn add(&mut self, parameter: usize, addition: Addition, gradient: Option<&[T]>) {
        let GradientStore { layout, mapping, .. } = self.store;
        let Addition { slot, merges } = addition;
        assert!(parameter >= self.published && slot + merges.max(1) <= layout.slots);
        let place = &layout.parameters[parameter];
        let offset = |slot| layout.offset::<T>(layout.buffer(self.replica, slot), place.start);
        let filled = self.filled[parameter];
        let is_filled = |one: &usize| filled >> one & 1 == 1;
        // SAFETY: until it is published, only this writer uses these slots, and the two differ.
        let (output, above) = unsafe {
            let above = (slot + 1..slot + merges).filter(is_filled);
            let above = above.map(|slot| mapping.slice(offset(slot), place.len()));
            (mapping.slice_mut(offset(slot), place.len()), above)
        };

        let own = is_filled(&slot).then_some(Values::Output(0));
        let inputs = own.into_iter().chain(above.chain(gradient).map(Values::Input));
        let mut terms: SmallVec<[_; 8]> = inputs.map(|values| Term { values, merges: 0 }).collect();
        match terms[..] {
            [] | [Term { values: Values::Output(_), .. }] => {}
            [Term { values: Values::Input(only), .. }] => {
                self.store.write_mode().copy(output, only)
            }
            _ => {
                let last = terms.len() - 1;
                terms[last].merges = last;
                Task { op: Op::Sum, terms: &terms, outputs: &mut [output] }.run();
            }
        }
        self.filled[parameter] = filled & ((1 << slot) - 1) | u64::from(!terms.is_empty()) << slot;
        if gradient.is_some() {
            self.store.flags(self.replica)[parameter].store(1, Relaxed);
        }
    }

    /// Gives the empty ones among a parameter's first `slots` a value that changes no sum.
    pub fn fill_empty(&mut self, parameter: usize, slots: usize) {
        let GradientStore { layout, mapping, .. } = self.store;
        assert!(parameter >= self.published && slots <= layout.slots);
        let place = &layout.parameters[parameter];
        for slot in (0..slots).filter(|slot| self.filled[parameter] >> slot & 1 == 0) {
            let offset = layout.offset::<T>(layout.buffer(self.replica, slot), place.start);
            // SAFETY: until it is published, only this writer uses the slot.
            let output = unsafe { mapping.slice_mut(offset, place.len()) };
            // x + -0.0 is x for every x. With +0.0, a sum of -0.0 would change its sign.
            output.fill(T::from(-0.0));
        }
    }

    /// Writes which parameters had a gradient into the first `slots`, so that this is summed too.
    pub fn write_flags(&mut self, slots: usize) {
        let GradientStore { layout, mapping, .. } = self.store;
        assert!(self.published < layout.parameters.len() && slots <= layout.slots);
        let Some(place) = &layout.flags else { return };
        for slot in 0..slots {
            let offset = layout.offset::<T>(layout.buffer(self.replica, slot), place.start);
            // SAFETY: until all parameters are published, only this writer uses the place.
            let output = unsafe { mapping.slice_mut(offset, place.len()) };
            let pairs = output.iter_mut().zip(self.store.flags(self.replica));
            pairs.for_each(|(value, flag)| *value = T::from(f32::from(flag.load(Relaxed))));
        }
    }

    pub fn published(&self) -> usize {
        self.published
    }

    /// Publishes the first `parameters`. From then on their slots are read-only, for all.
    pub fn publish(&mut self, parameters: usize) {
        self.published = self.published.max(parameters);
        let count = self.store.count(self.step, self.published);
        self.store.published(self.replica).count.store(count, Release);
    }

    /// How many parameters all must publish before this replica can combine its next bucket.
    pub fn awaited(&self) -> Option<usize> {
        let layout = &self.store.layout;
        (self.next_bucket < layout.buckets())
            .then(|| layout.parameters_before(layout.bucket(self.next_bucket).end))
    }

    pub fn buckets_left(&self) -> usize {
        let layout = &self.store.layout;
        layout.buckets().saturating_sub(self.next_bucket).div_ceil(layout.replicas)
    }

    /// Combines `parts` in each of this replica's buckets that all have published. Never waits.
    pub fn combine(&mut self, parts: &[Part]) {
        let (store, step) = (self.store, self.step);
        let GradientStore { layout, mapping, .. } = store;
        let is_ready = |count| count <= self.published && store.have_all_published(step, count);
        while self.awaited().is_some_and(is_ready) {
            let bucket = layout.bucket(self.next_bucket);
            let offset = |buffer| layout.offset::<T>(buffer, bucket.start);
            let term = |&Part { replica, slot, merges }| {
                // SAFETY: it is published, so nobody writes it until the step is closed.
                let values =
                    unsafe { mapping.slice(offset(layout.buffer(replica, slot)), bucket.len()) };
                (values, merges)
            };
            let terms: SmallVec<[_; 8]> = parts.iter().map(term).collect();
            // SAFETY: the bucket is this writer's, and all have begun this step, so none still
            // reads the last step's result.
            let output = unsafe { mapping.slice_mut::<T>(offset(0), bucket.len()) };
            if !terms.is_empty() {
                store.write_mode().fill(output, |start, range| sum(&terms, start, range));
            }
            self.next_bucket += layout.replicas;
        }
    }
}

/// Fills `output` with the sum of `terms`, each with its merges, from their element `start` on.
fn sum<T: Float>(terms: &[(&[T], usize)], start: usize, output: &mut [T]) {
    let terms: SmallVec<[_; 8]> = (terms.iter())
        .map(|&(values, merges)| Term { values: Values::Input(&values[start..]), merges })
        .collect();
    Task { op: Op::Sum, terms: &terms, outputs: &mut [output] }.run();
}
