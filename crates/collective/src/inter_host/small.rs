//! Small calls. The members on a host pass their data to its leader, the leaders run a
//! [`Butterfly`], and each posts the result on its host.

use bytemuck::Pod;
use smallvec::SmallVec;

use super::butterfly::{Butterfly, Merge, concatenate};
use super::stripe::Stripe;
use super::{finished, widen};
use crate::buffer::Buffer;
use crate::element::{Element, Op};
use crate::error::Result;
use crate::kernel::{Task, Term, Values};
use crate::shm::Exchange;
use crate::span::HostSpan;
use crate::sum_plan::{Subtree, TeamPlan};
use crate::transport::Disconnect;

/// Call it once this member's data is in its outbox. The leader makes its host's payload with
/// `collect`. Every member then calls `take` with the result, which has `len` elements.
fn through_leader<T: Pod>(
    exchange: &mut Exchange<'_>,
    len: usize,
    (collect, merge): (impl FnOnce(&Exchange<'_>) -> Buffer, impl Merge),
    take: impl FnOnce(&[T]),
) -> Result<()> {
    exchange.sync()?;
    let Some(stripe) = Stripe::new(exchange, 1) else {
        return exchange.sync().map(|()| take(&exchange.inbox(0)[..len]));
    };
    let result = Butterfly::run(&stripe, collect(exchange), merge)?;
    if result.values::<T>().len() != len {
        let peer = stripe.span.rounds[0].sources[0].0;
        return Err(stripe.endpoint.fail(stripe.loss(peer, Disconnect::Garbled)));
    }
    if exchange.channel.members.len() > 1 {
        exchange.outbox()[..len].copy_from_slice(result.values::<T>());
        exchange.sync()?;
    }
    take(result.values());
    Ok(())
}

/// Combines all members' `data`, and writes the result to its range `kept`.
pub(super) fn reduce<T: Element>(
    exchange: &mut Exchange<'_>,
    span: &HostSpan,
    (data, kept): (&mut [T], std::ops::Range<usize>),
    op: Op,
) -> Result<()> {
    let (len, plan) = (data.len(), span.member_plan::<T>(op));
    let is_alone = exchange.channel.members.len() == 1;
    let mut alone = Buffer::new(if is_alone { len * size_of::<T::Wide>() } else { 0 });
    widen(if is_alone { alone.values_mut() } else { exchange.outbox() }, data);
    let collect = |exchange: &Exchange<'_>| match is_alone {
        true => alone,
        false => sums::<T::Wide>(op, len, &plan.hosts.own, |member| exchange.inbox(member)),
    };
    let merge = |round: usize, payloads: &[&[u8]]| {
        let TeamPlan { counts, subtrees } = &plan.rounds[round];
        let mut parts = SmallVec::<[&[T::Wide]; 8]>::new();
        for (payload, &count) in payloads.iter().zip(counts) {
            let values =
                bytemuck::try_cast_slice(payload).ok().filter(|it| it.len() == count * len)?;
            parts.extend((0..count).map(|part| &values[part * len..][..len]));
        }
        Some(sums(op, len, subtrees, |part| parts[part]))
    };
    through_leader(exchange, len, (collect, merge), |sums: &[T::Wide]| {
        finished(&mut data[kept.clone()], &sums[kept], op, span.members.len());
    })
}

/// The sum of each of `subtrees`, end to end.
fn sums<'a, T: Element>(
    op: Op,
    len: usize,
    subtrees: &[Subtree],
    term: impl Fn(usize) -> &'a [T],
) -> Buffer {
    let mut all = Buffer::new(subtrees.len() * len * size_of::<T>());
    for (subtree, output) in subtrees.iter().zip(all.values_mut().chunks_mut(len.max(1))) {
        let term = |&(number, merges): &_| Term { values: Values::Input(term(number)), merges };
        let terms: SmallVec<[_; 8]> = subtree.iter().map(term).collect();
        Task { op: super::partial(op), terms: &terms, outputs: &mut [output] }.run();
    }
    all
}

pub(super) fn broadcast(
    exchange: &mut Exchange<'_>,
    span: &HostSpan,
    data: &mut [u8],
    source: usize,
) -> Result<()> {
    let (len, here) = (data.len(), &span.hosts[span.own]);
    let mut own = Buffer::default();
    match source.checked_sub(here.start).filter(|&at| at == exchange.channel.position) {
        Some(0) => own = Buffer::of(&[data]),
        Some(_) => exchange.outbox()[..len].copy_from_slice(data),
        None => {}
    }
    let collect = |exchange: &Exchange<'_>| match here.contains(&source) && source > here.start {
        true => Buffer::of(&[&exchange.inbox(source - here.start)[..len]]),
        false => own,
    };
    through_leader(exchange, len, (collect, concatenate), |result| data.copy_from_slice(result))
}

/// Calls `take` with all members' `input`, end to end.
pub(super) fn all_gather(
    exchange: &mut Exchange<'_>,
    span: &HostSpan,
    input: &[u8],
    take: impl FnOnce(&[u8]),
) -> Result<()> {
    if exchange.channel.position > 0 {
        exchange.outbox()[..input.len()].copy_from_slice(input);
    }
    let collect = |exchange: &Exchange<'_>| {
        let others =
            (1..exchange.channel.members.len()).map(|at| &exchange.inbox(at)[..input.len()]);
        Buffer::of(&[input].into_iter().chain(others).collect::<SmallVec<[_; 8]>>())
    };
    through_leader(exchange, input.len() * span.members.len(), (collect, concatenate), take)
}
