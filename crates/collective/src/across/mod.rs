//! The collectives of a group that spans hosts: shared memory inside each, and one stream of
//! partial sums between their leaders.
//!
//! Each of them is a sum. A broadcast is a sum of one term, and a gather is one of bytes, in which
//! each member has zeros outside its own block.

mod span;
mod summing;
mod talk;

use std::ops::Range;
use std::sync::Arc;

pub(crate) use self::span::{Fold, Pieces, Span};
pub(crate) use self::summing::Summing;
pub(crate) use self::talk::Talk;
use crate::element::{Arithmetic, Element, Op};
use crate::error::Result;
use crate::shm::Exchange;

/// What is summed, and where the result goes.
trait Data<T> {
    /// The positions of the members that have a term in this stretch.
    fn givers(&self, stretch: &Range<usize>) -> Range<usize>;
    fn give(&self, stretch: Range<usize>, term: &mut [T]);
    fn take(&mut self, stretch: Range<usize>, sum: &[T]);
}

/// In each round the followers post a piece of their terms, and the leader an earlier piece's sum.
fn relay<T: Element>(
    exchange: &mut Exchange<'_>,
    span: &Span,
    (op, len): (Op, usize),
    data: &mut dyn Data<T>,
) -> Result<()> {
    let (pieces, here) = (span.pieces::<T>(len), &span.hosts[span.own]);
    let position = here.start + exchange.channel.position;
    let Some(talk) = Talk::new(exchange) else {
        for (due, next) in pieces.turns() {
            let stretch = next.map(|piece| pieces.range(piece));
            if let Some(stretch) =
                stretch.filter(|stretch| data.givers(stretch).contains(&position))
            {
                data.give(stretch.clone(), &mut exchange.outbox()[..stretch.len()]);
            }
            exchange.trade()?;
            if let Some(stretch) = due.map(|piece| pieces.range(piece)) {
                data.take(stretch.clone(), &exchange.inbox(0)[..stretch.len()]);
            }
        }
        return Ok(());
    };
    let mut summing = Summing::<T>::new(talk, op, pieces, false);
    let (mut own, mut last_fold) = (vec![T::zeroed(); pieces.range(0).len()], None);
    for (due, next) in pieces.turns() {
        if let Some(piece) = due {
            let sum = summing.result(piece)?;
            if here.len() > 1 {
                exchange.outbox()[..pieces.range(piece).len()].copy_from_slice(sum.values::<T>());
            }
            data.take(pieces.range(piece), sum.values());
        }
        exchange.trade()?;
        let Some(piece) = next else { continue };
        let (stretch, givers) = (pieces.range(piece), data.givers(&pieces.range(piece)));
        if givers.contains(&position) {
            data.give(stretch.clone(), &mut own[..stretch.len()]);
        }
        last_fold.take_if(|(last, _)| *last != givers);
        let (_, fold) = last_fold.get_or_insert_with(|| {
            let is_ordered = T::Wide::IS_FLOAT && op == Op::Sum;
            (givers.clone(), Arc::new(Fold::of_members(span, givers.clone(), is_ordered)))
        });
        summing.feed(piece, fold, |term| match givers.start + term - here.start {
            0 => &own,
            follower => exchange.inbox(follower),
        })?;
    }
    Ok(())
}

/// Partial sums travel in the type that arithmetic is done in.
struct Reduction<'a, T> {
    data: &'a mut [T],
    members: usize,
    is_mean: bool,
    kept: Range<usize>,
}

impl<T: Element> Data<T::Wide> for Reduction<'_, T> {
    fn givers(&self, _: &Range<usize>) -> Range<usize> {
        0..self.members
    }

    fn give(&self, stretch: Range<usize>, term: &mut [T::Wide]) {
        term.iter_mut().zip(&self.data[stretch]).for_each(|(wide, value)| *wide = value.widen());
    }

    fn take(&mut self, stretch: Range<usize>, sum: &[T::Wide]) {
        let Some((here, inside)) = overlap(&stretch, &self.kept) else { return };
        let pairs = self.data[self.kept.clone()][inside].iter_mut().zip(&sum[here]);
        if self.is_mean {
            pairs
                .for_each(|(value, sum)| *value = T::narrow(sum.divided(self.members).canonical()));
        } else {
            pairs.for_each(|(value, &sum)| *value = T::narrow(sum));
        }
    }
}

/// Replaces the stretch `kept` of `data` with all members' `data`, combined.
pub(crate) fn reduce<T: Element>(
    exchange: &mut Exchange<'_>,
    span: &Span,
    (data, kept): (&mut [T], Range<usize>),
    op: Op,
) -> Result<()> {
    let (len, members, is_mean) = (data.len(), span.members.len(), op == Op::Mean);
    let op = if is_mean { Op::Sum } else { op };
    relay(exchange, span, (op, len), &mut Reduction { data, members, is_mean, kept })
}

struct Broadcast<'a> {
    data: &'a mut [u8],
    source: usize,
}

impl Data<u8> for Broadcast<'_> {
    fn givers(&self, _: &Range<usize>) -> Range<usize> {
        self.source..self.source + 1
    }

    fn give(&self, stretch: Range<usize>, term: &mut [u8]) {
        term.copy_from_slice(&self.data[stretch]);
    }

    fn take(&mut self, stretch: Range<usize>, sum: &[u8]) {
        self.data[stretch].copy_from_slice(sum);
    }
}

pub(crate) fn broadcast(
    exchange: &mut Exchange<'_>,
    span: &Span,
    data: &mut [u8],
    source: usize,
) -> Result<()> {
    relay(exchange, span, (Op::Sum, data.len()), &mut Broadcast { data, source })
}

struct Gather<'a> {
    input: &'a [u8],
    /// Where `input` belongs in `output`.
    block: Range<usize>,
    output: &'a mut [u8],
}

impl Data<u8> for Gather<'_> {
    fn givers(&self, stretch: &Range<usize>) -> Range<usize> {
        let width = self.input.len().max(1);
        stretch.start / width..stretch.end.div_ceil(width)
    }

    fn give(&self, stretch: Range<usize>, term: &mut [u8]) {
        term.fill(0);
        if let Some((here, inside)) = overlap(&stretch, &self.block) {
            term[here].copy_from_slice(&self.input[inside]);
        }
    }

    fn take(&mut self, stretch: Range<usize>, sum: &[u8]) {
        self.output[stretch].copy_from_slice(sum);
    }
}

pub(crate) fn all_gather(
    exchange: &mut Exchange<'_>,
    span: &Span,
    input: &[u8],
    output: &mut [u8],
) -> Result<()> {
    let start = (span.hosts[span.own].start + exchange.channel.position) * input.len();
    let (len, block) = (output.len(), start..start + input.len());
    relay(exchange, span, (Op::Sum, len), &mut Gather { input, block, output })
}

/// Returns once all members, on any host, have made the call of `exchange`.
pub(crate) fn meet(exchange: &mut Exchange<'_>) -> Result<()> {
    match &exchange.channel.span {
        Some(span) => all_gather(exchange, span, &[], &mut []),
        None => exchange.trade(),
    }
}

/// What two ranges share, counted from the start of each.
fn overlap(one: &Range<usize>, other: &Range<usize>) -> Option<(Range<usize>, Range<usize>)> {
    let (start, end) = (one.start.max(other.start), one.end.min(other.end));
    (start < end)
        .then(|| (start - one.start..end - one.start, start - other.start..end - other.start))
}
