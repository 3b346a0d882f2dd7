//! The leaders' part of a sum: pieces are dealt out to the hosts in turn.
//!
//! Every host sends its parts of a piece to that piece's *owner*, which merges them along the tree
//! and sends the result to all. With one part for each host, a host sends less than twice the data,
//! however many hosts there are. Many pieces are on their way at once, so no link idles.

use std::collections::VecDeque;
use std::marker::PhantomData;
use std::sync::Arc;

use super::{Fold, Pieces, Talk};
use crate::element::{Element, Op};
use crate::error::Result;
use crate::kernel::{Task, Term, Values};
use crate::net::{Frame, Inbox, Kind, Wire};

/// Up to this many bytes of parts travel in the opening frames, which saves two hops.
const ONE_HOP_BYTES: usize = 64 << 10;

pub(crate) struct Summing<T> {
    talk: Talk,
    op: Op,
    pieces: Pieces,
    is_open: bool,
    is_one_hop: bool,
    /// The pieces that this host owns, has sent its own parts of, and has yet to merge.
    duties: VecDeque<(usize, Arc<Fold>)>,
    element: PhantomData<T>,
}

impl<T: Element> Summing<T> {
    /// `is_open` says that the caller compares the hosts' calls itself.
    pub fn new(talk: Talk, op: Op, pieces: Pieces, is_open: bool) -> Self {
        let (is_one_hop, duties, element) = Default::default();
        Self { talk, op, pieces, is_open, is_one_hop, duties, element }
    }

    /// Sends this host's parts of the next `piece`. `term` gives the values of a term of `fold`.
    pub fn feed<'v>(
        &mut self,
        piece: usize,
        fold: &Arc<Fold>,
        term: impl Fn(usize) -> &'v [T],
    ) -> Result<()> {
        let part = |subtree: &Vec<(usize, usize)>| {
            self.merge(
                Kind::Part,
                piece,
                subtree.iter().map(|&(number, merges)| (term(number), merges)),
            )
        };
        let parts: Vec<_> = fold.own.iter().map(part).collect();
        if !std::mem::replace(&mut self.is_open, true) {
            if self.pieces.count == 1 && fold.parts.len() * self.bytes(0) <= ONE_HOP_BYTES {
                return self.sum_in_one_hop(fold, &parts);
            }
            self.talk.announce(&[]);
            self.talk.compare()?;
        }
        parts.into_iter().for_each(|part| self.talk.send(self.owner(piece), part));
        if self.owner(piece) == self.talk.span.own {
            self.duties.push_back((piece, Arc::clone(fold)));
        }
        self.talk.progress()?;
        self.do_duties()
    }

    /// The result of the next `piece`, if it has come.
    pub fn result_if_ready(&mut self, piece: usize) -> Result<Option<Arc<Frame>>> {
        self.do_duties()?;
        let (owner, bytes) = (self.owner(piece), Some(self.bytes(piece)));
        let has_come =
            self.talk.look(|inbox| inbox.count(self.talk.span.leader(owner), Kind::Sum) > 0);
        has_come.then(|| self.talk.take(owner, Kind::Sum, bytes)).transpose()
    }

    /// Waits for the result of the next `piece`. After the last one, the call is over.
    pub fn result(&mut self, piece: usize) -> Result<Arc<Frame>> {
        let span = Arc::clone(&self.talk.span);
        let owner = if self.is_one_hop { span.own } else { self.owner(piece) };
        let has_come = |inbox: &Inbox| inbox.count(span.leader(owner), Kind::Sum) > 0;
        while !self.talk.look(has_come) {
            let is_missing = |wire: &Wire, host| {
                self.lacks_parts(&wire.inbox, host) || (host == owner && host != span.own)
            };
            self.talk
                .wait(|wire| has_come(&wire.inbox) || self.can_merge(&wire.inbox), is_missing)?;
            self.do_duties()?;
        }
        if piece + 1 == self.pieces.count {
            self.talk.flush()?;
        }
        self.talk.take(owner, Kind::Sum, Some(self.bytes(piece)))
    }

    fn sum_in_one_hop(&mut self, fold: &Fold, own: &[Arc<Frame>]) -> Result<()> {
        self.talk.announce(&own.iter().map(|part| part.values()).collect::<Vec<_>>());
        let frames = self.talk.compare()?;
        let len = self.pieces.range(0).len();
        let mut cargo = Vec::new();
        for (host, frame) in frames.iter().enumerate() {
            let values = bytemuck::try_cast_slice::<u8, T>(Talk::cargo(frame)).ok();
            let values = values.filter(|values| values.len() == fold.counts[host] * len);
            cargo.push(values.ok_or_else(|| self.talk.garbled(host))?);
        }
        let term = |&(host, merges): &(usize, usize)| {
            (cargo[host].split_off(..len).unwrap_or_default(), merges)
        };
        self.talk.send(self.talk.span.own, self.merge(Kind::Sum, 0, fold.parts.iter().map(term)));
        self.is_one_hop = true;
        Ok(())
    }

    fn do_duties(&mut self) -> Result<()> {
        while self.talk.look(|inbox| self.can_merge(inbox))
            && let Some((piece, fold)) = self.duties.pop_front()
        {
            let take = |&(host, _): &(usize, usize)| {
                self.talk.take(host, Kind::Part, Some(self.bytes(piece)))
            };
            let frames = fold.parts.iter().map(take).collect::<Result<Vec<_>>>()?;
            let terms =
                frames.iter().zip(&fold.parts).map(|(frame, part)| (frame.values(), part.1));
            self.talk.send_to_all(&self.merge(Kind::Sum, piece, terms));
        }
        Ok(())
    }

    fn lacks_parts(&self, inbox: &Inbox, host: usize) -> bool {
        let have = inbox.count(self.talk.span.leader(host), Kind::Part);
        self.duties.front().is_some_and(|(_, fold)| have < fold.counts[host])
    }

    fn can_merge(&self, inbox: &Inbox) -> bool {
        let mut hosts = 0..self.talk.span.hosts.len();
        !self.duties.is_empty() && hosts.all(|host| !self.lacks_parts(inbox, host))
    }

    fn merge<'v>(
        &self,
        kind: Kind,
        piece: usize,
        terms: impl Iterator<Item = (&'v [T], usize)>,
    ) -> Arc<Frame> {
        let terms: Vec<_> =
            terms.map(|(values, merges)| Term { values: Values::Input(values), merges }).collect();
        let mut frame = Frame::blank(kind, self.bytes(piece));
        if !terms.is_empty() {
            Task { op: self.op, terms: &terms, outputs: &mut [frame.values_mut()] }.run();
        }
        Arc::new(frame)
    }

    fn owner(&self, piece: usize) -> usize {
        piece % self.talk.span.hosts.len()
    }

    fn bytes(&self, piece: usize) -> usize {
        self.pieces.range(piece).len() * size_of::<T>()
    }
}
