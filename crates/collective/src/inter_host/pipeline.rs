//! Moves a large call's data among the members of a stripe, piece by piece.
//!
//! Each piece has an *owner*. In a sum, every host sends it its *parts* of the piece: the partial
//! sums that it can compute alone. The owner merges those along the tree, and passes the result on
//! to all. The other collectives each do some of that. So none sends more than it must.
//!
//! Frames leave from the caller's memory, and arrive in it. A piece is merged and passed on while
//! it is in the cache, and further pieces are sent for as long as the sockets take them.

use std::ops::Range;

use smallvec::SmallVec;

use super::butterfly::{Butterfly, concatenate};
use super::stripe::{Stripe, Turn};
use crate::buffer::Buffer;
use crate::element::{Element, Op};
use crate::error::Result;
use crate::kernel::{Task, Term, Values};
use crate::span::Pieces;
use crate::sum_plan::SumPlan;
use crate::transport::Lane;

/// The most bytes that are on their way at once: what 25 Gbit/s carry in 10 ms.
const WINDOW_BYTES: usize = 32 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pattern {
    AllReduce,
    /// Two hosts swap all their data, and each sums it. That is the same bytes in half the hops.
    Swap,
    ReduceScatter,
    AllGather,
    Broadcast {
        root: usize,
    },
}

/// The memory of a call.
pub(crate) trait Operands<T> {
    /// Whether all before `end` may be used.
    fn is_ready(&mut self, _end: usize) -> bool {
        true
    }

    /// This host's terms in `range`, and that range of the result. A term may lie in the result.
    fn lend(&mut self, range: Range<usize>) -> (SmallVec<[Values<'_, T>; 8]>, &mut [T]);
}

impl<T> Operands<T> for [T] {
    fn lend(&mut self, range: Range<usize>) -> (SmallVec<[Values<'_, T>; 8]>, &mut [T]) {
        (smallvec::smallvec![Values::Output(0)], &mut self[range])
    }
}

pub(crate) struct Pipeline {
    pattern: Pattern,
    pieces: Pieces,
    sum: (Op, SumPlan),
    agreement: Butterfly,
    is_begun: bool,
    /// The pieces that have passed each stage: sent, merged by their owner, and received.
    sent: usize,
    merged: usize,
    received: usize,
    /// The other hosts' parts of the next piece to merge, and how many of them have come.
    parts: Buffer,
    num_parts: usize,
}

impl Pipeline {
    /// Only sums use `sum`.
    pub fn new(stripe: &Stripe, mut pattern: Pattern, pieces: Pieces, sum: (Op, SumPlan)) -> Self {
        if pattern == Pattern::AllReduce && sum.1.counts == [1, 1] {
            pattern = Pattern::Swap;
        }
        let agreement = Butterfly::new(stripe, Buffer::default());
        let (is_begun, sent, merged, received, parts, num_parts) = Default::default();
        Self { pattern, pieces, sum, agreement, is_begun, sent, merged, received, parts, num_parts }
    }

    /// Does all that is left.
    pub fn complete<T: Element>(
        &mut self,
        stripe: &Stripe,
        data: &mut (impl Operands<T> + ?Sized),
    ) -> Result<()> {
        stripe.run(|turn| self.advance(turn, data))?;
        self.agreement.check(stripe)
    }

    /// Moves up to one piece through each stage. Returns whether nothing more is to be done.
    pub fn advance<T: Element>(
        &mut self,
        turn: &mut Turn<'_>,
        data: &mut (impl Operands<T> + ?Sized),
    ) -> Result<bool> {
        if !std::mem::replace(&mut self.is_begun, true) {
            self.expect(turn);
        }
        let is_compared = self.agreement.advance(turn, concatenate)?;
        if !self.agreement.is_agreed() {
            return Ok(is_compared);
        }
        let before = self.sent + self.merged + self.received;
        // Pieces leave before the calls are compared, which saves a hop. None is read until then.
        if is_compared {
            self.receive(turn, data)?;
            self.merge(turn, data)?;
        }
        self.send(turn, data);
        if self.sent + self.merged + self.received > before {
            turn.note_progress();
        }
        Ok(is_compared && self.merged.min(self.received) == self.pieces.count)
    }

    fn expect(&self, turn: &mut Turn<'_>) {
        let span = &turn.stripe.span;
        for piece in 0..self.pieces.count.min(span.hosts.len() * span.lanes) {
            let Some((_, owner)) = self.pieces.get(piece) else { continue };
            let lane = self.lane(turn, piece);
            if self.is_merged_here(turn, owner) {
                let is_sender = |host: &usize| match self.pattern {
                    Pattern::Broadcast { root } => *host == root,
                    _ => self.sum.1.counts[*host] > 0,
                };
                let senders = span.others().filter(is_sender);
                senders.for_each(|host| turn.expect(host, Lane::to_owner(lane)));
            } else if self.is_passed_here(turn, owner) {
                turn.expect(owner, Lane::from_owner(lane));
            }
        }
    }

    fn send<T: Element>(&mut self, turn: &mut Turn<'_>, data: &mut (impl Operands<T> + ?Sized)) {
        let span = &turn.stripe.span;
        let window =
            (WINDOW_BYTES / (self.pieces.width * size_of::<T>())).max(4 * span.hosts.len());
        while self.sent < self.pieces.count.min(self.merged.min(self.received) + window) {
            let Some((range, owner)) = self.pieces.get(self.sent) else {
                self.sent += 1;
                continue;
            };
            let lane = self.lane(turn, self.sent);
            let (lane, targets): (_, SmallVec<[_; 8]>) = match self.pattern {
                Pattern::AllGather => {
                    (Lane::from_owner(lane), span.others().filter(|_| owner == span.own).collect())
                }
                Pattern::Swap => (Lane::to_owner(lane), span.others().collect()),
                Pattern::Broadcast { root } if root != span.own => (Lane::ONE_WAY, SmallVec::new()),
                _ => (
                    Lane::to_owner(lane),
                    [owner].into_iter().filter(|_| owner != span.own).collect(),
                ),
            };
            if !(data.is_ready(range.end) && targets.iter().all(|&host| turn.has_room(host, lane)))
            {
                return;
            }
            self.sent += 1;
            if targets.is_empty() {
                continue;
            }
            let (terms, result) = data.lend(range);
            let mut send = |values: &[T]| {
                let chunks = [bytemuck::cast_slice(values)];
                targets.iter().for_each(|&host| turn.send(host, lane, &chunks));
            };
            if matches!(self.pattern, Pattern::AllGather | Pattern::Broadcast { .. }) {
                return send(result);
            }
            let input = |number: usize| match terms[number] {
                Values::Input(values) => values,
                Values::Output(_) => &*result,
            };
            for subtree in &self.sum.1.own {
                if let &[(only, _)] = &subtree[..] {
                    send(input(only));
                    continue;
                }
                let term = |&(at, merges): &_| Term { values: Values::Input(input(at)), merges };
                let terms: SmallVec<[_; 8]> = subtree.iter().map(term).collect();
                let mut part = Buffer::new(size_of_val(result));
                Task { op: self.sum.0, terms: &terms, outputs: &mut [part.values_mut()] }.run();
                send(part.values());
            }
            return;
        }
    }

    fn merge<T: Element>(
        &mut self,
        turn: &mut Turn<'_>,
        data: &mut (impl Operands<T> + ?Sized),
    ) -> Result<()> {
        let span = &turn.stripe.span;
        let is_wanted = |owner| self.is_merged_here(turn, owner);
        let (piece, range) = self.next_from(self.merged, is_wanted);
        self.merged = piece;
        let Some((range, _)) = range else { return Ok(()) };
        let lane = self.lane(turn, piece);
        let (inward, outward) = (Lane::to_owner(lane), Lane::from_owner(lane));
        let targets: SmallVec<[_; 8]> = match self.pattern {
            Pattern::AllReduce => span.others().collect(),
            Pattern::Broadcast { root } => span.others().filter(|&host| host != root).collect(),
            _ => SmallVec::new(),
        };
        if !targets.iter().all(|&host| turn.has_room(host, outward)) {
            return Ok(());
        }
        let (terms, result) = data.lend(range);
        let is_whole = match self.pattern {
            Pattern::Broadcast { root } => {
                turn.receive_into(root, inward, bytemuck::cast_slice_mut(result))?
            }
            _ => self.sum(turn, inward, &terms, result)?,
        };
        if is_whole {
            let chunks = [bytemuck::cast_slice(result)];
            targets.iter().for_each(|&host| turn.send(host, outward, &chunks));
            self.merged += 1;
        }
        Ok(())
    }

    /// Fills `result` once all parts have come, and returns whether they have.
    fn sum<T: Element>(
        &mut self,
        turn: &mut Turn<'_>,
        lane: Lane,
        own: &[Values<'_, T>],
        result: &mut [T],
    ) -> Result<bool> {
        let ((op, plan), here) = (&self.sum, turn.stripe.span.own);
        let (width, len) = (self.pieces.width, result.len());
        if self.parts.values::<u8>().is_empty() {
            self.parts = Buffer::new((plan.parts.len() - plan.own.len()) * width * size_of::<T>());
        }
        let senders = plan.parts.iter().filter(|&&(host, _)| host != here);
        let places = senders.zip(self.parts.values_mut::<T>().chunks_mut(width));
        for (&(host, _), place) in places.skip(self.num_parts) {
            if !turn.receive_into(host, lane, bytemuck::cast_slice_mut(&mut place[..len]))? {
                return Ok(false);
            }
            self.num_parts += 1;
        }
        self.num_parts = 0;
        let (mut subtrees, mut others) = (plan.own.iter(), self.parts.values().chunks(width));
        let mut terms = SmallVec::<[_; 8]>::new();
        for &(host, merges) in &plan.parts {
            if host == here {
                let subtree = subtrees.next().into_iter().flatten();
                terms.extend(subtree.map(|&(at, merges)| Term { values: own[at], merges }));
            } else {
                terms.extend(
                    others.next().map(|one| Term { values: Values::Input(one), merges: 0 }),
                );
            }
            terms.last_mut().expect("a part has a term").merges += merges;
        }
        if !terms.is_empty() {
            Task { op: *op, terms: &terms, outputs: &mut [result] }.run();
        }
        Ok(true)
    }

    fn receive<T: Element>(
        &mut self,
        turn: &mut Turn<'_>,
        data: &mut (impl Operands<T> + ?Sized),
    ) -> Result<()> {
        let (piece, range) =
            self.next_from(self.received, |owner| self.is_passed_here(turn, owner));
        self.received = piece;
        let Some((range, owner)) = range else { return Ok(()) };
        let (lane, (_, result)) = (Lane::from_owner(self.lane(turn, piece)), data.lend(range));
        self.received +=
            usize::from(turn.receive_into(owner, lane, bytemuck::cast_slice_mut(result))?);
        Ok(())
    }

    /// The first piece from `start` on whose owner `is_wanted`, or the first that is not yet sent.
    /// A piece must leave before its place is overwritten.
    fn next_from(
        &self,
        start: usize,
        is_wanted: impl Fn(usize) -> bool,
    ) -> (usize, Option<(Range<usize>, usize)>) {
        let wanted =
            |piece| Some((piece, Some(self.pieces.get(piece).filter(|it| is_wanted(it.1))?)));
        (start..self.sent).find_map(wanted).unwrap_or((self.sent, None))
    }

    fn is_merged_here(&self, turn: &Turn<'_>, owner: usize) -> bool {
        let is_own = owner == turn.stripe.span.own;
        self.pattern == Pattern::Swap || (is_own && self.pattern != Pattern::AllGather)
    }

    fn is_passed_here(&self, turn: &Turn<'_>, owner: usize) -> bool {
        let own = turn.stripe.span.own;
        match self.pattern {
            Pattern::Swap | Pattern::ReduceScatter => false,
            Pattern::Broadcast { root } if root == own => false,
            _ => owner != own,
        }
    }

    fn lane(&self, turn: &Turn<'_>, piece: usize) -> usize {
        let span = &turn.stripe.span;
        (if self.pattern == Pattern::Swap { piece } else { piece / span.hosts.len() }) % span.lanes
    }
}
