//! One instance's part in a call between hosts: how it sends, receives and waits.

use std::panic::Location;
use std::sync::Arc;
use std::time::{Duration, Instant};

use podrun_layout::Instance;
use podrun_rendezvous::Activity;
use smallvec::SmallVec;

use crate::buffer::Buffer;
use crate::call::Call;
use crate::error::{Error, Result};
use crate::shm::{CHECK_INTERVAL, Endpoint, Exchange};
use crate::span::HostSpan;
use crate::transport::{Disconnect, Lane, NetState, Route};

/// A waiter keeps its core for a round trip, but for no longer than this.
const MAX_BUSY_TIME: Duration = Duration::from_millis(20);

/// The members that have the same place on their hosts, as one of them sees them.
#[derive(Clone)]
pub(crate) struct Stripe {
    pub span: Arc<HostSpan>,
    /// That place.
    pub number: usize,
    pub endpoint: Arc<Endpoint>,
    pub group: u64,
    pub call: Call,
    pub caller: &'static Location<'static>,
}

impl Stripe {
    /// `None` unless this instance is among the first `count` on its host.
    pub fn new(exchange: &Exchange<'_>, count: usize) -> Option<Self> {
        let &Exchange { channel, call, caller, .. } = exchange;
        let span = Arc::clone(channel.span.as_ref().filter(|_| channel.position < count)?);
        let (number, endpoint) = (channel.position, Arc::clone(&channel.endpoint));
        Some(Self { span, number, endpoint, group: channel.id, call, caller })
    }

    pub fn peer(&self, host: usize) -> Instance {
        self.span.on_host(host)[self.number]
    }

    /// Calls `work` once, without a wait. Returns whether a frame has moved.
    pub fn poll(&self, work: impl FnOnce(&mut Turn<'_>) -> Result<bool>) -> Result<bool> {
        let outcome = self.turn(None, work).map_err(|error| self.endpoint.fail(error))?;
        Ok(matches!(outcome, Outcome::Moved))
    }

    /// Calls `work` until it returns true, and all that it has sent is on its way.
    pub fn run(&self, mut work: impl FnMut(&mut Turn<'_>) -> Result<bool>) -> Result<()> {
        let busy_time = self.span.round_trip.min(MAX_BUSY_TIME);
        self.endpoint.waiting(|| {
            let mut last_check = Instant::now();
            loop {
                let mut outcome = self.turn(None, &mut work);
                self.endpoint.yield_until(busy_time, || {
                    if matches!(outcome, Ok(Outcome::Idle(_))) {
                        outcome = self.turn(None, &mut work);
                    }
                    !matches!(outcome, Ok(Outcome::Idle(_)))
                });
                while matches!(outcome, Ok(Outcome::Idle(_))) {
                    outcome = self.turn(Some(CHECK_INTERVAL), &mut work);
                    if let Ok(Outcome::Idle(missing)) = &outcome
                        && last_check.elapsed() > CHECK_INTERVAL
                    {
                        self.check_long_wait(missing)?;
                        last_check = Instant::now();
                    }
                }
                if matches!(outcome?, Outcome::Done) {
                    return Ok(());
                }
            }
        })
    }

    /// With `sleep`, it waits for up to that long if nothing has moved.
    fn turn(
        &self,
        sleep: Option<Duration>,
        work: impl FnOnce(&mut Turn<'_>) -> Result<bool>,
    ) -> Result<Outcome> {
        let failed = |error| {
            let (instance, call) = (self.endpoint.instance, self.call);
            Error::Setup(format!("instance {instance} cannot use the network in {call}: {error}"))
        };
        let net = &mut *self.endpoint.net();
        let mut unsent = net.flush().map_err(failed)?;
        let (awaited, has_moved, is_long_wait) = (SmallVec::new(), false, sleep.is_some());
        let mut turn =
            Turn { stripe: self, net, awaited, has_moved, is_long_wait, is_mismatch: false };
        let is_done = work(&mut turn)?;
        let Turn { net, awaited, has_moved, is_mismatch, .. } = turn;
        if is_done && has_moved {
            unsent = net.flush().map_err(failed)?;
        }
        let is_of_rounds = |lane| [Lane::PAIR, Lane::ONE_WAY].contains(&lane);
        unsent.retain(|&(_, lane)| is_of_rounds(lane) || !(is_mismatch || lane == Lane::MESSAGES));
        if is_done && unsent.is_empty() {
            return Ok(Outcome::Done);
        } else if has_moved {
            return Ok(Outcome::Moved);
        }
        let Some(timeout) = sleep else { return Ok(Outcome::Idle(None)) };
        net.sleep(&awaited, timeout).map_err(failed)?;
        Ok(Outcome::Idle(awaited.first().or(unsent.first()).map(|&(peer, _)| peer)))
    }

    fn check_long_wait(&self, missing: &Option<Instance>) -> Result<()> {
        // Each call ends with a round on this host, so nobody here can have finished it.
        for &member in self.span.on_host(self.span.own) {
            if let Some(disconnect) = self.endpoint.local_disconnect(member) {
                return Err(self.endpoint.loss(member, disconnect, self.call));
            }
        }
        let missing = missing.map_or(&[][..], |peer| self.span.neighbours(peer));
        self.endpoint.check_long_wait((self.call, self.caller), missing)
    }

    pub fn loss(&self, host: usize, disconnect: Disconnect) -> Error {
        self.endpoint.loss(self.peer(host), disconnect, self.call)
    }
}

enum Outcome {
    Done,
    Moved,
    /// After a sleep, this names the peer that is needed first.
    Idle(Option<Instance>),
}

/// The use of the network for a moment. Its errors have not failed the instance yet.
pub(crate) struct Turn<'a> {
    pub stripe: &'a Stripe,
    net: &'a mut NetState,
    awaited: SmallVec<[Route; 4]>,
    has_moved: bool,
    /// Whether a sleep follows if nothing moves, which only the routes that were tried will end.
    pub is_long_wait: bool,
    /// Hosts in another call will never read the pieces that have been sent ahead.
    pub is_mismatch: bool,
}

impl Turn<'_> {
    pub fn expect(&mut self, host: usize, lane: Lane) {
        self.net.transport.expect((self.stripe.peer(host), lane));
    }

    pub fn has_room(&self, host: usize, lane: Lane) -> bool {
        self.net.transport.has_room((self.stripe.peer(host), lane))
    }

    pub fn send(&mut self, host: usize, lane: Lane, chunks: &[&[u8]]) {
        self.net.transport.send((self.stripe.peer(host), lane), chunks);
        let bytes = chunks.iter().map(|chunk| chunk.len()).sum();
        self.stripe.endpoint.count_frame(bytes);
        self.trace(Activity::Sent, self.stripe.peer(host), bytes);
        self.has_moved = true;
    }

    pub fn receive(&mut self, host: usize, lane: Lane) -> Result<Option<Buffer>> {
        let route = (self.stripe.peer(host), lane);
        let frame = self.net.transport.receive(route).map_err(|end| self.stripe.loss(host, end))?;
        self.note(route, frame.as_ref().map(|frame| frame.values::<u8>().len()));
        Ok(frame)
    }

    /// See [`Transport::receive_into`](crate::transport::Transport::receive_into).
    pub fn receive_into(&mut self, host: usize, lane: Lane, target: &mut [u8]) -> Result<bool> {
        let route = (self.stripe.peer(host), lane);
        let has_come = self.net.transport.receive_into(route, target);
        let has_come = has_come.map_err(|end| self.stripe.loss(host, end))?;
        self.note(route, has_come.then_some(target.len()));
        Ok(has_come)
    }

    /// Notes work that needed no frame.
    pub fn note_progress(&mut self) {
        self.has_moved = true;
    }

    /// `bytes` are those of the frame, if one has come.
    fn note(&mut self, route: Route, bytes: Option<usize>) {
        self.has_moved |= bytes.is_some();
        match bytes {
            Some(bytes) => self.trace(Activity::Received, route.0, bytes),
            None => self.awaited.push(route),
        }
    }

    fn trace(&self, kind: fn(u64, u64) -> Activity, peer: Instance, bytes: usize) {
        self.stripe.endpoint.counters().trace.add(kind(peer.0 as u64, bytes as u64));
    }
}
