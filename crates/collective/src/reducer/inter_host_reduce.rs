//! A stripe's part in a step that spans hosts: it sends its pieces of what the host has published,
//! and receives their sums into the result.

use std::ops::Range;
use std::sync::Arc;

use podrun_layout::{Replica, Shape};
use smallvec::SmallVec;

use super::replicas_of;
use crate::element::{Float, Op};
use crate::error::Result;
use crate::inter_host::{Operands, Pattern, Pipeline, Stripe};
use crate::kernel::Values;
use crate::schedule::Part;
use crate::shm::{Exchange, GradientStore, StepId, StripeReader};
use crate::sum_plan::SumPlan;

pub(super) struct InterHostReduce<T> {
    stripe: Stripe,
    pipeline: Pipeline,
    terms: Terms<T>,
    has_many_pieces: bool,
}

/// The slots in which this host's replicas have left their subtrees.
struct Terms<T> {
    reader: StripeReader<T>,
    slots: Vec<(Replica, usize)>,
}

impl<T: Float> Operands<T> for Terms<T> {
    fn is_ready(&mut self, end: usize) -> bool {
        self.reader.extend_to(end)
    }

    fn lend(&mut self, range: Range<usize>) -> (SmallVec<[Values<'_, T>; 8]>, &mut [T]) {
        self.reader.lend(&self.slots, range)
    }
}

impl<T: Float> InterHostReduce<T> {
    /// `None` unless the step spans hosts, and this instance has a stripe of it.
    pub fn begin(
        exchange: &Exchange<'_>,
        (store, step): (&Arc<GradientStore<T>>, StepId),
        shape: Shape,
        parts: &[Part],
    ) -> Option<Self> {
        let (span, len) = (exchange.channel.span.as_ref()?, store.layout.flat_len);
        let stripes = span.stripes(len * size_of::<T>());
        let (stripe, hosts) = (Stripe::new(exchange, stripes)?, span.hosts.len());
        let replicas = |host| replicas_of(shape, span.on_host(host));
        let ends: Vec<_> = (0..hosts).map(|host| replicas(host).end).collect();
        let term = |part: &Part| (ends.partition_point(|&end| end <= part.replica.0), part.merges);
        let plan = SumPlan::new(hosts, span.own, &parts.iter().map(term).collect::<Vec<_>>());
        let here = replicas(span.own);
        let own = parts.iter().filter(|part| here.contains(&part.replica.0));
        let slots = own.map(|part| (Replica(part.replica.0 - here.start), part.slot)).collect();
        let pieces = span.dealt_pieces::<T>(len, (stripe.number, stripes));
        let reader = store.stripe_reader(step, stripe.number, hosts * pieces.width, pieces.stride);
        let has_many_pieces = pieces.count > hosts;
        let pipeline = Pipeline::new(&stripe, Pattern::AllReduce, pieces, (Op::Sum, plan));
        Some(Self { stripe, pipeline, terms: Terms { reader, slots }, has_many_pieces })
    }

    /// Whether a progress thread would help. With one piece for each host, all would be sent before
    /// the thread had started.
    pub fn is_worth_a_thread(&self) -> bool {
        self.has_many_pieces && self.stripe.endpoint.allows_threads()
    }

    /// Sends and receives what it can without waiting. Returns whether it made progress.
    ///
    /// `complete` reports a mismatched call, since its thread knows the call site.
    pub fn advance(&mut self) -> Result<bool> {
        self.stripe.poll(|turn| self.pipeline.advance(turn, &mut self.terms))
    }

    /// Does the rest, once all replicas on this host have published everything.
    pub fn complete(&mut self) -> Result<()> {
        self.pipeline.complete(&self.stripe, &mut self.terms)
    }
}
