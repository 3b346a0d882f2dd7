//! One instance's connection to its job: how it waits for the others, and how it fails.

use std::collections::HashMap;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::panic::Location;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};
use std::{hint, io};

use podrun_layout::{Instance, ranges};
use podrun_log::debug;
use podrun_rendezvous::mapping::{Mapping, create_segment};
use podrun_rendezvous::{
    Activity, Address, Client, Counters, GroupNews, Network, Report, StatusTable,
};

use super::home::Home;
use super::yielding::Yielding;
use crate::call::{self, Call};
use crate::error::{Error, Result};
use crate::hooks;
use crate::transport::{Disconnect, NetState};

/// This spins for about ten microseconds. A peer that is running answers well within that.
const SPINS: usize = 512;
/// This spins for about as long as another core takes to switch from one instance to the next.
const SPINS_IF_CROWDED: usize = 128;
/// The least time between two calls of the hooks, which may have to take an interpreter's lock.
pub(crate) const CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// After a mismatch, the time that a peer which is still in its step has to publish its call site.
const SITE_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct Endpoint {
    pub instance: Instance,
    table: Arc<StatusTable>,
    pub home: Arc<Home>,
    /// `None` where shared memory carries everything.
    pub network: Option<Arc<Network>>,
    net: Option<Mutex<NetState>>,
    /// Held while a thread waits for `net`, so that one which locks it in a loop cannot starve it.
    next_for_net: Mutex<()>,
    /// The frames and the bytes that collectives have sent.
    traffic: [AtomicU64; 2],
    /// `None` in a job of one without a launcher.
    client: Option<Client>,
    is_busy: AtomicBool,
    has_messenger: AtomicBool,
    /// The thread whose wait is published. One may wait for a message while another is in a call.
    published_waiter: Mutex<Option<ThreadId>>,
    yielding: Yielding,
    failure: OnceLock<Error>,
    /// How many groups have been made of each set of instances, by the set's digest.
    groups_made: Mutex<HashMap<u64, u64>>,
}

/// Held during a collective call. Making one at a time gives each instance one order of calls.
pub(super) struct CallGuard<'a>(&'a AtomicBool);

impl Drop for CallGuard<'_> {
    fn drop(&mut self) {
        self.0.store(false, Release);
    }
}

impl Endpoint {
    /// Joins the job at `address`, or without one makes a job of its own.
    pub fn new(
        address: Option<&Address>,
        instance: Instance,
        instances: usize,
    ) -> io::Result<Self> {
        let joined = match address {
            Some(address) => {
                Client::join(address, instance).map(|(client, fd)| (Some(client), fd))?
            }
            None => (None, create_segment(StatusTable::bytes(instances))?),
        };
        Self::open(joined, instance, instances, None)
    }

    /// A job of its own, whose counters and reports are those of `instance` at `address`.
    pub fn of_replacement(address: &Address, instance: Instance) -> io::Result<Self> {
        let (client, segment) = Client::join(address, instance)?;
        let table = Arc::new(StatusTable::map(&segment, client.instances.clone())?);
        let home = Home::new(instance, table, Some(client));
        Self::open((None, create_segment(StatusTable::bytes(1))?), Instance(0), 1, Some(home))
    }

    /// Without a `home`, this is the instance's first group.
    pub fn open(
        (client, segment): (Option<Client>, OwnedFd),
        instance: Instance,
        instances: usize,
        home: Option<Arc<Home>>,
    ) -> io::Result<Self> {
        let here = client.as_ref().map_or(0..instances, |client| client.instances.clone());
        let network = client.as_ref().map(Client::network).transpose()?.flatten().map(Arc::new);
        let last = network.as_ref().and_then(|network| network.hosts.last());
        if last.map_or(&here, |host| &host.instances).end != instances {
            return Err(io::Error::other(format!("it does not have {instances} instances")));
        }
        let table = Arc::new(StatusTable::map(&segment, here)?);
        let open =
            |(network, client)| NetState::open(network, client, &table, instance).map(Mutex::new);
        let net = network.as_ref().zip(client.as_ref()).map(open).transpose()?;
        Ok(Self {
            home: home.unwrap_or_else(|| Home::new(instance, table.clone(), client.clone())),
            instance,
            table,
            net,
            next_for_net: Mutex::default(),
            traffic: Default::default(),
            network,
            client,
            is_busy: AtomicBool::new(false),
            has_messenger: AtomicBool::new(false),
            published_waiter: Mutex::default(),
            yielding: Yielding::default(),
            failure: OnceLock::new(),
            groups_made: Mutex::default(),
        })
    }

    /// Maps the segment that `holders` know as `id`.
    pub(super) fn map(&self, id: u64, bytes: usize, holders: &[Instance]) -> Result<Mapping> {
        let segment = match &self.client {
            Some(client) => {
                client.segment(call::digest([id, holders[0].0 as u64]), bytes, holders.len())
            }
            None => create_segment(bytes),
        };
        segment.and_then(|segment| Mapping::new(&segment, bytes)).map_err(|error| {
            self.fail(Error::Setup(format!(
                "instance {} cannot map {bytes} bytes of shared memory: {error}; check `ulimit -v`",
                self.instance
            )))
        })
    }

    /// Locks the network state of a job that spans hosts. Unlock it before [`fail`](Self::fail).
    pub fn net(&self) -> MutexGuard<'_, NetState> {
        let net = self.net.as_ref().expect("a group spans hosts only in a job that has a network");
        let _next = self.next_for_net.lock();
        net.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether a background thread may use the network while the program's own threads run.
    pub fn allows_threads(&self) -> bool {
        self.net.is_none() || self.net().transport.allows_threads()
    }

    pub fn count_frame(&self, bytes: usize) {
        self.traffic[0].fetch_add(1, Relaxed);
        self.traffic[1].fetch_add(bytes as u64, Relaxed);
    }

    pub fn traffic(&self) -> [u64; 2] {
        self.traffic.each_ref().map(|count| count.load(Relaxed))
    }

    /// See [`Yielding::until`].
    pub fn yield_until(&self, more_time: Duration, is_done: impl FnMut() -> bool) {
        self.yielding.until(more_time, is_done);
    }

    /// Returns true only the first time.
    pub(super) fn claim_messages(&self) -> bool {
        !self.has_messenger.swap(true, Acquire)
    }

    fn close(&self, failure: Option<&Error>) {
        if self.net.is_some() {
            self.net().close(self.instance, failure);
        }
    }

    pub fn local_instances(&self) -> Range<usize> {
        self.client.as_ref().map_or(0..1, |client| client.instances.clone())
    }

    /// Whether the job's threads outnumber the host's cores. All on the host agree.
    pub fn is_crowded(&self) -> bool {
        self.client.as_ref().is_some_and(|client| client.is_crowded)
    }

    /// How many programs have joined as this instance, this one included.
    pub fn run(&self) -> u64 {
        self.home.client.as_ref().map_or(1, |client| client.run)
    }

    pub fn counters(&self) -> &Counters {
        self.home.counters()
    }

    /// Sends `report` to the agent. Without a launcher there is no record, so it is dropped.
    pub fn report(&self, report: Report) {
        self.home.client.iter().for_each(|client| client.report(report.clone()));
    }

    /// A new group id, on which the instances with `digest` agree without communicating.
    pub fn next_group_id(&self, digest: u64) -> u64 {
        let mut groups_made = self.groups_made.lock().unwrap_or_else(PoisonError::into_inner);
        let count = groups_made.entry(digest).or_default();
        *count += 1;
        call::digest([digest, *count])
    }

    #[inline]
    pub fn check_not_failed(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |error| Err(error.clone()))
    }

    pub(super) fn begin_call(&self) -> Result<CallGuard<'_>> {
        self.check_not_failed()?;
        if self.is_busy.swap(true, Acquire) {
            return Err(Error::InvalidArgument(
                "another collective or gradient step of this instance is still open; \
                 make such calls one after the other"
                    .into(),
            ));
        }
        self.counters().count_call();
        Ok(CallGuard(&self.is_busy))
    }

    /// Ends this instance's part in the job, and tells the others why. The first reason stays.
    #[cold]
    pub fn fail(&self, error: Error) -> Error {
        let publish = || {
            debug!("failed: {error}");
            self.table.mark_failed(self.instance, &error.to_failure(self.instance));
            self.close(Some(&error));
            error
        };
        self.failure.get_or_init(publish).clone()
    }

    /// Wakes those who wait for what this instance has posted.
    pub fn wake(&self) {
        self.table.wake(self.instance);
    }

    /// Wakes this instance's waiters, and waits until `has_arrived` holds for each position in
    /// `members`. It spins first, then yields, and then sleeps on a futex.
    #[inline]
    pub fn wait(
        &self,
        (call, caller): (Call, &Location<'_>),
        members: &[Instance],
        has_arrived: impl Fn(usize) -> bool,
    ) -> Result<()> {
        let mut spins =
            if self.is_crowded() { self.spins_if_crowded(members, &has_arrived) } else { SPINS };
        let mut position = 0;
        while position < members.len() {
            if has_arrived(position) {
                position += 1;
            } else if spins > 0 {
                spins -= 1;
                hint::spin_loop();
            } else {
                break;
            }
        }
        // Waking comes last: its fence would keep our post and the peers' from overlapping.
        self.wake();
        if position == members.len() {
            return Ok(());
        }
        self.waiting(|| self.wait_long((call, caller), members, &has_arrived))
    }

    /// Spins only if no awaited peer may need this core. In that case yielding only adds delay.
    fn spins_if_crowded(&self, members: &[Instance], has_arrived: &dyn Fn(usize) -> bool) -> usize {
        self.table.note_core(self.instance);
        let needs_no_yield = |(position, &peer): (usize, &Instance)| {
            self.table.are_apart(self.instance, peer) || has_arrived(position)
        };
        if members.iter().enumerate().all(needs_no_yield) { SPINS_IF_CROWDED } else { 0 }
    }

    /// Runs `wait` and counts its time. If it fails, this instance fails.
    pub fn waiting(&self, wait: impl FnOnce() -> Result<()>) -> Result<()> {
        let trace = &self.counters().trace;
        let (traced, start, result) = (trace.start(), Instant::now(), wait());
        trace.add_since(traced, Activity::Wait);
        self.counters().count_waiting(start.elapsed());
        self.counters().waits_in.set("");
        result.map_err(|error| self.fail(error))
    }

    fn wait_long(
        &self,
        (call, caller): (Call, &Location<'_>),
        members: &[Instance],
        has_arrived: &dyn Fn(usize) -> bool,
    ) -> Result<()> {
        let mut missing = (0..members.len()).peekable();
        self.yield_until(Duration::ZERO, || {
            while missing.next_if(|&position| has_arrived(position)).is_some() {}
            missing.peek().is_none()
        });
        let mut last_check = Instant::now();
        for position in missing {
            let peer = members[position];
            while !has_arrived(position) {
                let mut peer_error = None;
                let deadlock = self.table.sleep((self.instance, call.0), peer, || {
                    peer_error = self.peer_error(call, members, has_arrived);
                    peer_error.is_some() || has_arrived(position)
                });
                let deadlock =
                    deadlock.map(|all| all.into_iter().map(|(one, call)| (one, Call(call))));
                peer_error.or_else(|| deadlock.map(Error::deadlock)).map_or(Ok(()), Err)?;
                if last_check.elapsed() > CHECK_INTERVAL && !has_arrived(position) {
                    let missing = (position..members.len())
                        .filter(|&other| other == position || !has_arrived(other));
                    let missing: Vec<_> = missing.map(|other| members[other]).collect();
                    self.check_long_wait((call, caller), &missing)?;
                    last_check = Instant::now();
                }
            }
        }
        Ok(())
    }

    /// The periodic work of a long wait: check for interruptions, and publish who is missing.
    pub fn check_long_wait(
        &self,
        (call, caller): (Call, &Location<'_>),
        missing: &[Instance],
    ) -> Result<()> {
        let Some(&peer) = missing.first() else { return Ok(()) };
        self.check_interruption(call, peer)?;
        // Nobody else would notice the end of an instance that serves the rendezvous itself.
        if let Some(server) = self.client.as_ref().and_then(Client::lost_server) {
            self.table.mark_gone(server);
        }
        let (counters, this_thread) = (self.counters(), Some(thread::current().id()));
        let place = counters.waits_in.get().is_none().then(|| hooks::site(caller));
        let mut waiter = self.published_waiter.lock().unwrap_or_else(PoisonError::into_inner);
        if place.is_some() || *waiter == this_thread {
            let by_leader = self.awaited_by_leader(missing).filter(|_| !call.is_transfer());
            let own = || ranges::format(missing.iter().map(|member| member.0));
            counters.waits_for.set(&by_leader.unwrap_or_else(own));
        }
        if let Some(place) = place {
            debug!("still waiting for instance {peer} in {call}");
            counters.waits_in.set(&format!("{call} at {place}"));
            *waiter = this_thread;
        }
        Ok(())
    }

    /// A host's first members use the network for all, so report whom those wait for.
    fn awaited_by_leader(&self, missing: &[Instance]) -> Option<String> {
        let here = self.network.as_ref()?.local_instances(self.instance);
        let awaited = |leader: &Instance| {
            let is_ahead = (here.start..self.instance.0).contains(&leader.0);
            let counters = is_ahead.then(|| self.table.counters(*leader))?;
            counters.waits_in.get().and(counters.waits_for.get())
        };
        missing.iter().map(awaited).collect::<Option<Vec<_>>>()?.into_iter().next()
    }

    /// Fails because `calls` differ. All their callers see that, and each publishes its call site.
    #[cold]
    pub fn fail_to_match(&self, calls: &[(Instance, Call)], caller: &Location<'_>) -> Error {
        self.table.counters(self.instance).site.set(&hooks::site(caller));
        let site = |instance| self.table.counters(instance).site.get();
        let is_silent = |&(instance, _): &(Instance, Call)| {
            site(instance).is_none() && !self.table.is_gone(instance)
        };
        let start = Instant::now();
        while calls.iter().any(is_silent) && start.elapsed() < SITE_TIMEOUT {
            thread::sleep(Duration::from_millis(1));
        }
        let with_site = |&(instance, call): &(Instance, Call)| match site(instance) {
            Some(site) => (instance, format!("{call} at {site}")),
            None => (instance, call.to_string()),
        };
        self.fail(Error::different_calls(calls.iter().map(with_site)))
    }

    fn check_interruption(&self, call: Call, peer: Instance) -> Result<()> {
        if self.counters().was_told(GroupNews::Interrupt) {
            let message = format!("the launcher has interrupted {call}");
            return Err(Error::PeerLost { instance: peer, message });
        }
        let Some(what) = hooks::interruption() else { return Ok(()) };
        let instance = self.instance;
        let message =
            format!("instance {instance} {what} while it waited for instance {peer} in {call}");
        Err(Error::PeerLost { instance, message })
    }

    /// The reason why some member will never arrive, if there is one. A member may arrive and then
    /// leave, so its state is read before its arrival.
    fn peer_error(
        &self,
        call: Call,
        members: &[Instance],
        has_arrived: &dyn Fn(usize) -> bool,
    ) -> Option<Error> {
        members.iter().enumerate().find_map(|(position, &peer)| {
            let disconnect = self.local_disconnect(peer)?;
            (!has_arrived(position)).then(|| self.loss(peer, disconnect, call))
        })
    }

    pub fn is_gone(&self, peer: Instance) -> bool {
        self.table.is_gone(peer)
    }

    /// Why `peer`, which is on this host, will post nothing more.
    pub fn local_disconnect(&self, peer: Instance) -> Option<Disconnect> {
        let is_gone = self.table.is_gone(peer);
        let failure = self.table.failure(peer).map(Error::from_failure);
        failure.map(Disconnect::Failed).or(is_gone.then_some(Disconnect::Left))
    }

    /// The error of `call`, which needs a `peer` that has disconnected.
    pub fn loss(&self, peer: Instance, disconnect: Disconnect, call: Call) -> Error {
        let own = self.instance;
        let [here, there] = [own, peer].map(|one| {
            let host = self.network.as_ref().map_or("", |network| &network.host_of(one).name);
            format!("instance {one} on host {host}")
        });
        let message = match disconnect {
            // This instance is well, so the fault lies between the two.
            Disconnect::Failed(Error::PeerLost { instance, message }) if instance == own => message,
            Disconnect::Failed(error) => return error,
            Disconnect::Left => return Error::left(peer, own, call),
            Disconnect::Unreachable(why) => format!("{here} cannot reach {there} ({why})"),
            Disconnect::Tampered => format!(
                "{}, on its way from {there} to {here}; look for faulty hardware or an intruder",
                podrun_net::Tampered
            ),
            Disconnect::Garbled => format!(
                "{there} sent what does not fit {call}; use one version of podrun on all hosts"
            ),
        };
        Error::PeerLost { instance: peer, message }
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        if self.home.is_in_own_process() && self.failure.get().is_none() {
            self.table.mark_gone(self.instance);
            self.close(None);
        }
    }
}
