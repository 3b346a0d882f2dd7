//! One collective call, as a host's leader has it with the other leaders.

use std::panic::Location;
use std::sync::Arc;
use std::time::{Duration, Instant};

use podrun_layout::Instance;

use super::Span;
use crate::call::Call;
use crate::error::{Error, Result};
use crate::hooks;
use crate::net::{Ending, Frame, Inbox, Kind, Wire};
use crate::shm::{CHECK_INTERVAL, Endpoint, Exchange};

/// The group's id, and the call.
type Heading = [u64; 4];

#[derive(Clone)]
pub(crate) struct Talk {
    pub span: Arc<Span>,
    endpoint: Arc<Endpoint>,
    group: u64,
    call: Call,
    caller: &'static Location<'static>,
}

impl Talk {
    /// `None` unless this instance leads in a group that spans hosts.
    pub fn new(exchange: &Exchange<'_>) -> Option<Self> {
        let &Exchange { channel, call, caller, .. } = exchange;
        let span = Arc::clone(channel.span.as_ref().filter(|_| channel.position == 0)?);
        Some(Self {
            span,
            endpoint: Arc::clone(&channel.endpoint),
            group: channel.id,
            call,
            caller,
        })
    }

    /// Whether a thread of our own may use the network, while the program does what it likes.
    pub fn allows_threads(&self) -> bool {
        self.endpoint.wire().transport.allows_threads()
    }

    /// To this host too.
    pub fn send(&self, host: usize, frame: Arc<Frame>) {
        let (mut wire, leader) = (self.endpoint.wire(), self.span.leader(host));
        match host == self.span.own {
            true => wire.inbox.push(leader, frame),
            false => wire.transport.send(leader, frame),
        }
    }

    pub fn send_to_all(&self, frame: &Arc<Frame>) {
        let (own, hosts) = (self.span.own, self.span.hosts.len());
        (own + 1..hosts).chain(0..=own).for_each(|host| self.send(host, Arc::clone(frame)));
    }

    pub fn look<T>(&self, at: impl FnOnce(&Inbox) -> T) -> T {
        at(&self.endpoint.wire().inbox)
    }

    /// The next frame of `kind`, which has come. It must hold `bytes`, if they are given.
    pub fn take(&self, host: usize, kind: Kind, bytes: Option<usize>) -> Result<Arc<Frame>> {
        let frame = self.endpoint.wire().inbox.take(self.span.leader(host), kind);
        let fits =
            |frame: &Arc<Frame>| bytes.is_none_or(|bytes| frame.values::<u8>().len() == bytes);
        frame.filter(fits).ok_or_else(|| self.garbled(host))
    }

    pub fn garbled(&self, host: usize) -> Error {
        let (peer, call) = (self.span.leader(host), self.call);
        self.endpoint.fail(Error::Mismatch(format!(
            "instance {peer} sent what does not fit {call}; use one version of podrun on all hosts"
        )))
    }

    /// Waits for each host's next frame of `kind`.
    fn gather(&self, kind: Kind) -> Result<Vec<Arc<Frame>>> {
        let is_missing = |wire: &Wire, host| wire.inbox.count(self.span.leader(host), kind) == 0;
        self.wait(|wire| self.hosts().all(|host| !is_missing(wire, host)), is_missing)?;
        self.hosts().map(|host| self.take(host, kind, None)).collect()
    }

    fn heading(&self) -> Heading {
        let [head, len, argument] = self.call.0;
        [self.group, head, len, argument]
    }

    /// Names the call to all hosts, without waiting.
    pub fn announce(&self, cargo: &[&[u8]]) {
        let heading = self.heading();
        self.send_to_all(&Frame::of(
            Kind::Opening,
            &[&[bytemuck::bytes_of(&heading)], cargo].concat(),
        ));
    }

    /// Whether all hosts have announced this call, so that `compare` would pass at once.
    pub fn is_agreed(&self) -> bool {
        let (wire, own) = (self.endpoint.wire(), self.heading());
        self.hosts().all(|host| {
            let opening = wire.inbox.peek(self.span.leader(host), Kind::Opening);
            opening.is_some_and(|frame| frame.values().starts_with(&own))
        })
    }

    /// Checks that all hosts have announced this call. Returns their frames, for [`Self::cargo`].
    pub fn compare(&self) -> Result<Vec<Arc<Frame>>> {
        let (own, frames) = (self.heading(), self.gather(Kind::Opening)?);
        let heading = |host: usize| {
            frames[host].values().first_chunk().copied().ok_or_else(|| self.garbled(host))
        };
        let headings = self.hosts().map(heading).collect::<Result<Vec<Heading>>>()?;
        if headings.iter().all(|&heading| heading == own) {
            return Ok(frames);
        }
        let calls = headings.iter().map(|&[_, call @ ..]| Call(call));
        if headings.iter().any(|heading| heading[0] != self.group) {
            let leaders = self.hosts().map(|host| self.span.leader(host));
            return Err(self.endpoint.fail(Error::deadlock(leaders.zip(calls))));
        }
        self.send_to_all(&Frame::of(Kind::Site, &[hooks::site(self.caller).as_bytes()]));
        let sites = self.gather(Kind::Site)?;
        let placed = calls.zip(sites).enumerate().flat_map(|(host, (call, site))| {
            let placed = format!("{call} at {}", String::from_utf8_lossy(site.values()));
            self.span.on_host(host).iter().map(move |&member| (member, placed.clone()))
        });
        Err(self.endpoint.fail(Error::different_calls(placed)))
    }

    pub fn cargo(frame: &Frame) -> &[u8] {
        &frame.values()[size_of::<Heading>()..]
    }

    /// Waits until all that was sent is on its way. A peer that has ended needs nothing more.
    pub fn flush(&self) -> Result<()> {
        let is_owed = |wire: &Wire, host| {
            let leader = self.span.leader(host);
            wire.transport.has_unsent(leader) && wire.inbox.ending(leader).is_none()
        };
        self.wait(|wire| self.hosts().all(|host| !is_owed(wire, host)), is_owed)
    }

    /// Moves what can be moved now.
    pub fn progress(&self) -> Result<()> {
        self.progress_for(Duration::ZERO).map_err(|error| self.endpoint.fail(error))
    }

    /// Waits until `is_done`. It fails if a host of which `is_missing` holds has ended.
    pub fn wait(
        &self,
        is_done: impl Fn(&Wire) -> bool,
        is_missing: impl Fn(&Wire, usize) -> bool,
    ) -> Result<()> {
        let wait = || {
            let mut last_check = Instant::now();
            while !is_done(&self.endpoint.wire()) {
                let missing: Vec<_> = {
                    let wire = self.endpoint.wire();
                    self.hosts().filter(|&host| is_missing(&wire, host)).collect()
                };
                missing
                    .iter()
                    .find_map(|&host| self.obstacle(self.span.leader(host)))
                    .map_or(Ok(()), Err)?;
                if last_check.elapsed() > CHECK_INTERVAL {
                    let members: Vec<_> =
                        missing.iter().flat_map(|&host| self.span.on_host(host)).copied().collect();
                    self.endpoint.attend((self.call, self.caller), &members)?;
                    last_check = Instant::now();
                }
                self.progress_for(CHECK_INTERVAL)?;
            }
            Ok(())
        };
        self.endpoint.waiting(wait)
    }

    fn hosts(&self) -> std::ops::Range<usize> {
        0..self.span.hosts.len()
    }

    fn progress_for(&self, patience: Duration) -> Result<()> {
        self.endpoint.wire().progress(&self.span.peers, patience).map_err(|error| {
            let instance = self.endpoint.instance;
            Error::Setup(format!(
                "instance {instance} cannot use the network in {}: {error}",
                self.call
            ))
        })
    }

    fn obstacle(&self, peer: Instance) -> Option<Error> {
        let (own, call) = (self.endpoint.instance, self.call);
        Some(match self.look(|inbox| inbox.ending(peer).cloned())? {
            Ending::Left => Error::left(peer, own, call),
            Ending::Failed(error) => error,
            Ending::Unreachable(why) => {
                let network = self.endpoint.network.as_ref()?;
                let [here, there] = [own, peer].map(|one| &network.host_of(one).name);
                let message = format!(
                    "instance {own} on host {here} cannot reach instance {peer} on host {there} \
                     ({why})"
                );
                Error::PeerLost { instance: peer, message }
            }
        })
    }
}
