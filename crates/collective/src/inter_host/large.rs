//! Large calls. Each host has a *block* of the data, of which it owns the pieces. Each stripe takes
//! a slice of every block, and runs a [`Pipeline`] on those. Before and after that, the members on
//! a host pass the slices to each other through shared memory.

use std::ops::Range;

use bytemuck::Pod;
use smallvec::SmallVec;

use super::pipeline::{Operands, Pattern, Pipeline};
use super::stripe::Stripe;
use super::{finished, overlap, partial, widen};
use crate::buffer::Buffer;
use crate::element::{Element, Op};
use crate::error::Result;
use crate::group::{chunk, pieces};
use crate::kernel::{Task, Term, Values};
use crate::shm::{Exchange, MAILBOX_BYTES};
use crate::span::HostSpan;
use crate::sum_plan::SumPlan;

/// A stripe holds its host's partial sums of so much of a sum at a time.
const SUM_BYTES: usize = 16 << 20;

/// Ranges of the data, laid side by side in places of one `width`.
struct Slices {
    ranges: Vec<Range<usize>>,
    width: usize,
}

impl Slices {
    /// Slice number `index` of each block.
    fn of(blocks: &[Range<usize>], index: usize, width: usize) -> Self {
        let ranges = blocks.iter().map(|block| chunk(block.clone(), index, width)).collect();
        Self { ranges, width }
    }

    fn len(&self) -> usize {
        self.ranges.len() * self.width
    }

    /// What lies in `window` of those places: each range of the data, with its place in the window.
    fn within(&self, window: &Range<usize>) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        (window.start / self.width..window.end.div_ceil(self.width)).filter_map(move |index| {
            let (range, start) = (&self.ranges[index], index * self.width);
            let (place, inside) = overlap(window, &(start..start + range.len()))?;
            Some((range.start + inside.start..range.start + inside.end, place))
        })
    }
}

/// Each member on this host that has `slices` posts them. All others copy them into `data`.
fn share(exchange: &mut Exchange<'_>, slices: &[Option<Slices>], data: &mut [u8]) -> Result<()> {
    let (own, all) = (exchange.channel.position, 0..data.len());
    if exchange.channel.members.len() == 1 {
        return Ok(());
    }
    let read = |data: &[u8], range, _, place: &mut [u8]| place.copy_from_slice(&data[range]);
    post(exchange, slices, (data, all), read, |member| member != own)
}

/// Like [`share`]. `read` fills a place with a range of the data, which has the offset given in the
/// member's slices. Only the range `kept` of `data` is written, from the members that are wanted.
fn post<T: Pod>(
    exchange: &mut Exchange<'_>,
    slices: &[Option<Slices>],
    (data, kept): (&mut [T], Range<usize>),
    read: impl Fn(&[T], Range<usize>, usize, &mut [T]),
    is_wanted: impl Fn(usize) -> bool,
) -> Result<()> {
    let len = slices.iter().flatten().map(Slices::len).max().unwrap_or(0);
    for window in pieces(len, MAILBOX_BYTES / size_of::<T>()) {
        if let Some(Some(own)) = slices.get(exchange.channel.position) {
            for (range, place) in own.within(&window) {
                read(data, range, window.start + place.start, &mut exchange.outbox()[place]);
            }
        }
        exchange.sync()?;
        for (member, theirs) in slices.iter().enumerate().filter(|&(member, _)| is_wanted(member)) {
            for (range, place) in theirs.iter().flat_map(|theirs| theirs.within(&window)) {
                let Some((from, to)) = overlap(&range, &kept) else { continue };
                data[kept.clone()][to].copy_from_slice(&exchange.inbox(member)[place][from]);
            }
        }
    }
    Ok(())
}

/// A broadcast or an all-gather, once this host's own `data` is on all its members.
fn spread(
    exchange: &mut Exchange<'_>,
    span: &HostSpan,
    (pattern, blocks): (Pattern, &[Range<usize>]),
    data: &mut [u8],
) -> Result<()> {
    let count = span.stripes(data.len());
    let width = longest(blocks).div_ceil(count);
    let mut slices: Vec<_> = (0..count).map(|stripe| Slices::of(blocks, stripe, width)).collect();
    exchange.sync()?;
    if let Some(stripe) = Stripe::new(exchange, count) {
        let pieces = span.pieces_of::<u8>(slices[stripe.number].ranges.clone());
        Pipeline::new(&stripe, pattern, pieces, (Op::Sum, SumPlan::default()))
            .complete(&stripe, data)?;
    }
    match pattern {
        Pattern::Broadcast { root } if root == span.own => return exchange.sync(),
        Pattern::AllGather => slices.iter_mut().for_each(|one| one.ranges[span.own] = 0..0),
        _ => {}
    }
    share(exchange, &slices.into_iter().map(Some).collect::<Vec<_>>(), data)
}

pub(super) fn broadcast(
    exchange: &mut Exchange<'_>,
    span: &HostSpan,
    data: &mut [u8],
    source: usize,
) -> Result<()> {
    let (root, len) = (span.host_of(source), data.len());
    if root == span.own {
        let whole =
            |at| (at == source).then(|| Slices::of(&[Range { start: 0, end: len }], 0, len));
        share(exchange, &span.hosts[root].clone().map(whole).collect::<Vec<_>>(), data)?;
    }
    // The root owns nothing, so it sends each byte once.
    let mut blocks = even_blocks(len, span.hosts.len() - 1);
    blocks.insert(root, 0..0);
    spread(exchange, span, (Pattern::Broadcast { root }, &blocks), data)
}

pub(super) fn all_gather(
    exchange: &mut Exchange<'_>,
    span: &HostSpan,
    input: &[u8],
    output: &mut [u8],
) -> Result<()> {
    let (here, len) = (span.hosts[span.own].clone(), input.len());
    output[(here.start + exchange.channel.position) * len..][..len].copy_from_slice(input);
    let all = [Range { start: 0, end: output.len() }];
    let inputs: Vec<_> = here.map(|position| Some(Slices::of(&all, position, len))).collect();
    share(exchange, &inputs, output)?;
    let blocks: Vec<_> = span.hosts.iter().map(|host| host.start * len..host.end * len).collect();
    spread(exchange, span, (Pattern::AllGather, &blocks), output)
}

/// Combines all members' `data`, and writes the result to its range `kept`.
pub(super) fn reduce<T: Element>(
    exchange: &mut Exchange<'_>,
    span: &HostSpan,
    (pattern, blocks): (Pattern, &[Range<usize>]),
    (data, kept): (&mut [T], Range<usize>),
    op: Op,
) -> Result<()> {
    let (plan, members) = (&span.member_plan::<T>(op).hosts, span.members.len());
    let count = span.stripes(size_of_val(data));
    let stripe = Stripe::new(exchange, count);
    if let Some(stripe) = stripe.as_ref().filter(|_| members == span.hosts.len()) {
        let pieces = span.pieces_of::<T>(blocks.to_vec());
        return Pipeline::new(stripe, pattern, pieces, (op, plan.clone())).complete(stripe, data);
    }
    let most = (SUM_BYTES / size_of::<T::Wide>() / blocks.len()).max(1);
    let width = longest(blocks).div_ceil(count).min(most);
    let len = if stripe.is_some() { blocks.len() * width } else { 0 };
    let mut parts = Parts { all: Buffer::new(plan.own.len() * len * size_of::<T::Wide>()), len };
    for first in (0..longest(blocks).div_ceil(width)).step_by(count) {
        let slices: Vec<_> =
            (first..first + count).map(|at| Slices::of(blocks, at, width)).collect();
        sum_on_host(exchange, &slices, data, (partial(op), plan), &mut parts)?;
        if let Some(stripe) = &stripe {
            let ranges = slices[stripe.number].ranges.iter().zip((0..).step_by(width));
            let places = ranges.map(|(range, start)| start..start + range.len()).collect();
            let (pieces, sum) = (span.pieces_of::<T::Wide>(places), (partial(op), plan.merged()));
            Pipeline::new(stripe, pattern, pieces, sum).complete::<T::Wide>(stripe, &mut parts)?;
        }
        let shown =
            if pattern == Pattern::AllReduce { 0..blocks.len() } else { span.own..span.own + 1 };
        let of_stripe = |index| Some(Slices::of(&blocks[shown.clone()], index, width));
        let slices: Vec<_> = (first..first + count).map(of_stripe).collect();
        let read = |_: &[T], _, offset: usize, place: &mut [T]| {
            finished(place, &parts.all.values()[shown.start * width + offset..], op, members);
        };
        post(exchange, &slices, (data, kept.clone()), read, |_| true)?;
    }
    Ok(())
}

/// A host's parts of a stripe's slices, end to end. The result replaces the first.
struct Parts {
    all: Buffer,
    len: usize,
}

impl<T: Pod> Operands<T> for Parts {
    fn lend(&mut self, range: Range<usize>) -> (SmallVec<[Values<'_, T>; 8]>, &mut [T]) {
        let (first, rest) = self.all.values_mut().split_at_mut(self.len);
        let rest = rest.chunks(self.len).map(|part| Values::Input(&part[range.clone()]));
        ([Values::Output(0)].into_iter().chain(rest).collect(), &mut first[range])
    }
}

/// Each member sends each stripe its `slices` of `data`, which that adds up to its `parts`.
fn sum_on_host<T: Element>(
    exchange: &mut Exchange<'_>,
    slices: &[Slices],
    data: &[T],
    (op, plan): (Op, &SumPlan),
    parts: &mut Parts,
) -> Result<()> {
    let (own, cell_len) = (exchange.channel.position, exchange.channel.cell_len::<T::Wide>());
    let mut scratch = Buffer::new(cell_len * size_of::<T::Wide>());
    for window in pieces(slices[0].len(), cell_len) {
        for (stripe, theirs) in slices.iter().enumerate() {
            let cell = if stripe == own { scratch.values_mut() } else { exchange.cell_mut(stripe) };
            theirs.within(&window).for_each(|(range, place)| widen(&mut cell[place], &data[range]));
        }
        exchange.swap()?;
        let outputs = parts.all.values_mut::<T::Wide>().chunks_mut(parts.len.max(1));
        for (subtree, output) in plan.own.iter().zip(outputs) {
            let values = |at| if at == own { scratch.values() } else { exchange.cell(at) };
            let term = |&(at, merges): &_| Term { values: Values::Input(values(at)), merges };
            let terms: SmallVec<[_; 8]> = subtree.iter().map(term).collect();
            Task { op, terms: &terms, outputs: &mut [&mut output[window.clone()]] }.run();
        }
    }
    Ok(())
}

pub(super) fn even_blocks(len: usize, count: usize) -> Vec<Range<usize>> {
    // Blocks start on whole cache lines.
    let width = len.div_ceil(count).next_multiple_of(64);
    (0..count).map(|index| chunk(0..len, index, width)).collect()
}

fn longest(blocks: &[Range<usize>]) -> usize {
    blocks.iter().map(Range::len).max().unwrap_or(0)
}
