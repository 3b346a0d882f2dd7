//! The collectives of a group that spans hosts.
//!
//! A small call takes log(H) rounds among the hosts' *leaders*, their first members (`small`). A
//! large one sends the fewest bytes, and is shared among *stripes*: the hosts' first members, their
//! second ones, and so on (`large`). Either way the additions are those of the one tree.

mod butterfly;
mod large;
mod pipeline;
pub(crate) mod rounds;
mod small;
mod stripe;

use std::ops::Range;

use podrun_layout::even_share;

use self::butterfly::HEAD_BYTES;
pub(crate) use self::pipeline::{Operands, Pattern, Pipeline};
pub(crate) use self::stripe::Stripe;
use crate::element::{Arithmetic, Element, Op};
use crate::error::Result;
use crate::group::pieces;
use crate::shm::{Exchange, MAILBOX_BYTES};
use crate::span::HostSpan;

/// A frame costs its sender and its receiver about as much time as so many bytes.
const FRAME_BYTES: usize = 16 << 10;
/// With fewer hosts, one butterfly after another loses more to latency than it saves in frames.
const MANY_HOSTS: usize = 16;

/// Whether `count` butterflies, in which a host receives `bytes` in all, cost less than a pipeline
/// that has so many `stages`, and a call of `call_bytes`.
fn is_small(
    span: &HostSpan,
    (count, bytes): (usize, usize),
    stages: usize,
    call_bytes: usize,
) -> bool {
    let hosts = span.hosts.len();
    let of_stage = (hosts - 1) * (FRAME_BYTES + call_bytes / hosts / span.stripes(call_bytes));
    let further_frames = count.saturating_sub(1) * span.frames_per_butterfly;
    (count <= 1 || hosts >= MANY_HOSTS) && further_frames * FRAME_BYTES + bytes <= stages * of_stage
}

/// The most bytes of each of `parts` in one butterfly.
fn small_bytes(span: &HostSpan, parts: usize) -> usize {
    MAILBOX_BYTES.min((span.max_frame_bytes - HEAD_BYTES) / parts)
}

/// Replaces `data` with all members' `data`, combined.
pub(crate) fn all_reduce<T: Element>(
    exchange: &mut Exchange<'_>,
    span: &HostSpan,
    data: &mut [T],
    op: Op,
) -> Result<()> {
    let len = data.len();
    reduce(exchange, span, (data, 0..len), op, Pattern::AllReduce, || {
        large::even_blocks(len, span.hosts.len())
    })
}

/// Like [`all_reduce`], but for this member's block of `data` only. Returns where that lies.
pub(crate) fn reduce_scatter<T: Element>(
    exchange: &mut Exchange<'_>,
    span: &HostSpan,
    data: &mut [T],
    op: Op,
) -> Result<Range<usize>> {
    let len = data.len();
    let block = |position| even_share(len, span.members.len(), position);
    let kept = block(span.hosts[span.own].start + exchange.channel.position);
    let of_host = |host: &Range<usize>| block(host.start).start..block(host.end - 1).end;
    let blocks = || span.hosts.iter().map(of_host).collect();
    reduce(exchange, span, (data, kept.clone()), op, Pattern::ReduceScatter, blocks).map(|()| kept)
}

fn reduce<T: Element>(
    exchange: &mut Exchange<'_>,
    span: &HostSpan,
    (data, kept): (&mut [T], Range<usize>),
    op: Op,
    pattern: Pattern,
    blocks: impl FnOnce() -> Vec<Range<usize>>,
) -> Result<()> {
    let (plan, len) = (span.member_plan::<T>(op), data.len());
    let width = small_bytes(span, plan.most_parts) / size_of::<T::Wide>();
    let cost = (len.div_ceil(width), plan.parts_received * len * size_of::<T::Wide>());
    if !is_small(span, cost, 1 + usize::from(pattern == Pattern::AllReduce), size_of_val(data)) {
        return large::reduce(exchange, span, (pattern, &blocks()), (data, kept), op);
    }
    pieces(len, width).try_for_each(|piece| {
        let kept = overlap(&piece, &kept).map_or(0..0, |(inside, _)| inside);
        small::reduce(exchange, span, (&mut data[piece], kept), op)
    })
}

pub(crate) fn broadcast(
    exchange: &mut Exchange<'_>,
    span: &HostSpan,
    data: &mut [u8],
    source: usize,
) -> Result<()> {
    let (len, width) = (data.len(), small_bytes(span, 1));
    if !is_small(span, (len.div_ceil(width), span.frames_per_butterfly * len), 2, len) {
        return large::broadcast(exchange, span, data, source);
    }
    pieces(len, width)
        .try_for_each(|piece| small::broadcast(exchange, span, &mut data[piece], source))
}

pub(crate) fn all_gather(
    exchange: &mut Exchange<'_>,
    span: &HostSpan,
    input: &[u8],
    output: &mut [u8],
) -> Result<()> {
    let (len, width) = (input.len(), small_bytes(span, 1) / span.members.len());
    let received = output.len() - output.len() / span.hosts.len();
    if !is_small(span, (len.div_ceil(width), received), 1, output.len()) {
        return large::all_gather(exchange, span, input, output);
    }
    pieces(len, width).try_for_each(|piece| {
        small::all_gather(exchange, span, &input[piece.clone()], |all| {
            let blocks = output.chunks_mut(len.max(1)).zip(all.chunks(piece.len().max(1)));
            blocks.for_each(|(block, values)| block[piece.clone()].copy_from_slice(values));
        })
    })
}

/// Returns once all members, on any host, have made the call of `exchange`.
pub(crate) fn barrier(exchange: &mut Exchange<'_>) -> Result<()> {
    match &exchange.channel.span {
        Some(span) => small::all_gather(exchange, span, &[], |_| ()),
        None => exchange.sync(),
    }
}

/// The operation that gives partial results of `op`.
fn partial(op: Op) -> Op {
    if op == Op::Mean { Op::Sum } else { op }
}

/// Partial sums travel in the wide type, so that they are rounded once.
fn widen<T: Element>(target: &mut [T::Wide], values: &[T]) {
    target.iter_mut().zip(values).for_each(|(wide, value)| *wide = value.widen());
}

/// Fills `target` from the [`partial`] results of all `members`.
fn finished<T: Element>(target: &mut [T], sums: &[T::Wide], op: Op, members: usize) {
    let pairs = target.iter_mut().zip(sums);
    if op == Op::Mean {
        pairs.for_each(|(value, sum)| *value = T::narrow(sum.divided(members).canonical()));
    } else {
        pairs.for_each(|(value, &sum)| *value = T::narrow(sum));
    }
}

/// The intersection of two ranges, relative to the start of each.
fn overlap(one: &Range<usize>, other: &Range<usize>) -> Option<(Range<usize>, Range<usize>)> {
    let (start, end) = (one.start.max(other.start), one.end.min(other.end));
    (start < end)
        .then(|| (start - one.start..end - one.start, start - other.start..end - other.start))
}
