//! Recursive doubling: how every call begins, and all that a small one needs.
//!
//! In each round, neighbouring *teams* of hosts swap what they know, and merge into one team. So
//! all know all after log(H) rounds. Each frame names its call. Since the rounds are the same for
//! any call, hosts that are in different ones still meet, and find that out.

use smallvec::SmallVec;

use super::stripe::{Stripe, Turn};
use crate::buffer::Buffer;
use crate::call::Call;
use crate::error::{Error, Result};
use crate::hooks;
use crate::transport::Disconnect;

/// The group's id, the call, and whether the sender knows of a host in another call.
type Head = [u64; 5];
pub(crate) const HEAD_BYTES: usize = size_of::<Head>();
/// A mismatch lists no more different calls than this.
const MAX_LISTED: usize = 32;
const MAX_SITE_CHARS: usize = 512;

/// Makes a team's payload from those of its parts in a round, or `None` if they do not fit.
pub(crate) trait Merge: FnMut(usize, &[&[u8]]) -> Option<Buffer> {}

impl<F: FnMut(usize, &[&[u8]]) -> Option<Buffer>> Merge for F {}

pub(crate) fn concatenate(_round: usize, payloads: &[&[u8]]) -> Option<Buffer> {
    Some(Buffer::of(payloads))
}

pub(crate) struct Butterfly {
    head: Head,
    payload: Buffer,
    round: usize,
    has_sent: bool,
    /// The frames that have come, for the sources of all rounds in turn.
    frames: SmallVec<[Option<Buffer>; 4]>,
    /// How many of those belong to earlier rounds.
    num_used: usize,
}

impl Butterfly {
    pub fn new(stripe: &Stripe, payload: Buffer) -> Self {
        let [head, len, argument] = stripe.call.0;
        let (round, has_sent, frames, num_used) = Default::default();
        let head = [stripe.group, head, len, argument, 0];
        Self { head, payload, round, has_sent, frames, num_used }
    }

    /// Runs all rounds, and returns the payload of all hosts.
    pub fn run(stripe: &Stripe, payload: Buffer, mut merge: impl Merge) -> Result<Buffer> {
        let mut butterfly = Self::new(stripe, payload);
        stripe.run(|turn| butterfly.advance(turn, &mut merge))?;
        butterfly.check(stripe).map(|()| butterfly.payload)
    }

    /// Returns whether all rounds are done.
    pub fn advance(&mut self, turn: &mut Turn<'_>, mut merge: impl Merge) -> Result<bool> {
        let rounds = &turn.stripe.span.rounds;
        let sources = || rounds.iter().flat_map(|round| &round.sources);
        while let Some(round) = rounds.get(self.round) {
            if !std::mem::replace(&mut self.has_sent, true) {
                let chunks = [bytemuck::bytes_of(&self.head), self.payload.values()];
                round.targets.iter().for_each(|&(host, lane)| turn.send(host, lane, &chunks));
            }
            if self.frames.is_empty() {
                sources().for_each(|&(host, lane)| turn.expect(host, lane));
                self.frames.extend(sources().map(|_| None));
            }
            let present = self.num_used..self.num_used + round.sources.len();
            // A peer of a later round may have failed, while that of this one is only slow.
            let end = if turn.is_long_wait { self.frames.len() } else { present.end };
            let open = sources().zip(&mut self.frames).take(end).skip(present.start);
            for (&(host, lane), frame) in open.filter(|(_, frame)| frame.is_none()) {
                *frame = turn.receive(host, lane)?;
                if let Some(frame) = frame {
                    check_group(turn.stripe, host, frame)?;
                }
            }
            let Some(frames) = self.frames[present.clone()].iter().map(Option::as_ref).collect()
            else {
                return Ok(false);
            };
            let frames: SmallVec<[&Buffer; 4]> = frames;
            let differs = frames.iter().any(|frame| !frame.values().starts_with(&self.head));
            self.head[4] |= u64::from(differs);
            let mut payloads: SmallVec<[_; 4]> =
                frames.iter().map(|frame| &frame.values()[HEAD_BYTES..]).collect();
            payloads.insert(round.own, self.payload.values());
            let garbled = || turn.stripe.loss(round.sources[0].0, Disconnect::Garbled);
            let merged = match self.is_agreed() {
                true => merge(self.round, &payloads).ok_or_else(garbled)?,
                false => Buffer::default(),
            };
            drop((payloads, frames));
            (self.payload, self.has_sent, self.num_used) = (merged, false, present.end);
            self.round += 1;
        }
        turn.is_mismatch |= !self.is_agreed();
        Ok(true)
    }

    /// Whether all hosts so far are in this call.
    pub fn is_agreed(&self) -> bool {
        self.head[4] == 0
    }

    /// Call it after the last round. If the calls differ, all hosts then learn each other's.
    pub fn check(&self, stripe: &Stripe) -> Result<()> {
        if self.is_agreed() {
            return Ok(());
        }
        let site: String = hooks::site(stripe.caller).chars().take(MAX_SITE_CHARS).collect();
        let own: Calls = vec![(format!("{} at {site}", stripe.call), vec![stripe.span.own])];
        let mut listing = Self::new(stripe, encode(&own).unwrap_or_default());
        listing.head[1..].fill(0);
        stripe.run(|turn| {
            turn.is_mismatch = true;
            listing.advance(turn, merge_calls)
        })?;
        let calls: Calls = postcard::from_bytes(listing.payload.values()).unwrap_or_default();
        let placed = calls.iter().flat_map(|(call, hosts)| {
            let members = hosts.iter().filter_map(|&host| stripe.span.hosts.get(host));
            members.flat_map(|all| &stripe.span.members[all.clone()]).map(move |&one| (one, call))
        });
        Err(stripe.endpoint.fail(Error::different_calls(placed)))
    }
}

/// A host in another group's call takes no part in this one's later rounds.
fn check_group(stripe: &Stripe, host: usize, frame: &Buffer) -> Result<()> {
    let garbled = || stripe.loss(host, Disconnect::Garbled);
    let &[group, call @ .., _]: &Head = frame.values().first_chunk().ok_or_else(garbled)?;
    if group == stripe.group {
        return Ok(());
    }
    let mut calls = [(stripe.endpoint.instance, stripe.call), (stripe.peer(host), Call(call))];
    calls.sort_by_key(|&(instance, _)| instance);
    Err(Error::deadlock(calls))
}

/// Each call with its line, and the hosts that are in it.
type Calls = Vec<(String, Vec<usize>)>;

fn encode(calls: &Calls) -> Option<Buffer> {
    Some(Buffer::of(&[&postcard::to_stdvec(calls).ok()?]))
}

fn merge_calls(_round: usize, payloads: &[&[u8]]) -> Option<Buffer> {
    let mut all = Calls::new();
    for payload in payloads {
        for (call, hosts) in postcard::from_bytes::<Calls>(payload).ok()? {
            match all.iter_mut().find(|(known, _)| *known == call) {
                Some((_, so_far)) => so_far.extend(hosts),
                None => all.push((call, hosts)),
            }
        }
    }
    all.truncate(MAX_LISTED);
    encode(&all)
}
