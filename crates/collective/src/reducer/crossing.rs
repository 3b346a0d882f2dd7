//! A leader's part in a step that spans hosts: it sends what its host has published, piece by
//! piece, and writes the sums that come back into the result.

use std::sync::Arc;

use podrun_layout::{Replica, Shape};

use super::replicas_of;
use crate::across::{Fold, Pieces, Summing, Talk};
use crate::element::{Float, Op};
use crate::error::Result;
use crate::net::Frame;
use crate::schedule::Part;
use crate::shm::Harvest;

pub(super) struct Crossing<T> {
    talk: Talk,
    summing: Summing<T>,
    harvest: Harvest<T>,
    fold: Arc<Fold>,
    parts: Vec<Part>,
    /// The host's first, from which the store counts.
    first_replica: usize,
    pieces: Pieces,
    /// How many pieces have set out, and how many of those are in the result.
    sent: usize,
    summed: usize,
}

impl<T: Float> Crossing<T> {
    pub fn begin(
        talk: Talk,
        harvest: Harvest<T>,
        len: usize,
        shape: Shape,
        parts: &[Part],
    ) -> Self {
        talk.announce(&[]);
        let span = &talk.span;
        let replicas = |host| replicas_of(shape, span.on_host(host));
        let ends: Vec<_> = (0..span.hosts.len()).map(|host| replicas(host).end).collect();
        let term = |part: &Part| (ends.partition_point(|&end| end <= part.replica.0), part.merges);
        let fold = Arc::new(Fold::new(span, &parts.iter().map(term).collect::<Vec<_>>()));
        let (pieces, first_replica) = (span.pieces::<T>(len), replicas(span.own).start);
        let (summing, parts) = (Summing::new(talk.clone(), Op::Sum, pieces, true), parts.to_vec());
        Self { talk, summing, harvest, fold, parts, first_replica, pieces, sent: 0, summed: 0 }
    }

    /// With one piece for each host, all would be sent before a thread had started.
    pub fn is_worth_a_thread(&self) -> bool {
        self.pieces.count > self.talk.span.hosts.len() && self.talk.allows_threads()
    }

    /// Does what needs no waiting. Returns whether there was any.
    pub fn advance(&mut self) -> Result<bool> {
        self.talk.progress()?;
        // A host in another call is found by `complete`, on the thread that can name its line.
        if self.sent == 0 && !self.talk.is_agreed() {
            return Ok(false);
        }
        let before = self.sent + self.summed;
        while self.summed < self.sent
            && let Some(sum) = self.summing.result_if_ready(self.summed)?
        {
            self.keep(&sum);
        }
        self.send_what_is_ready()?;
        Ok(self.sent + self.summed > before)
    }

    /// Does the rest, once all on this host have published everything.
    pub fn complete(&mut self) -> Result<()> {
        self.talk.compare()?;
        while self.summed < self.pieces.count {
            self.send_what_is_ready()?;
            let sum = self.summing.result(self.summed)?;
            self.keep(&sum);
        }
        self.talk.flush()
    }

    fn send_what_is_ready(&mut self) -> Result<()> {
        while self.sent < self.pieces.count.min(self.summed + self.pieces.lag)
            && let stretch = self.pieces.range(self.sent)
            && self.harvest.extend_to(stretch.end)
        {
            self.summing.feed(self.sent, &self.fold, |number| {
                let Part { replica, slot, .. } = self.parts[number];
                self.harvest.slot(Replica(replica.0 - self.first_replica), slot, stretch.clone())
            })?;
            self.sent += 1;
        }
        Ok(())
    }

    fn keep(&mut self, sum: &Frame) {
        self.harvest.keep(self.pieces.range(self.summed), sum.values());
        self.summed += 1;
    }
}
