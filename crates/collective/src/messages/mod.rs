//! Messages from one instance to another. They are independent of the collectives and their order.
//!
//! A message finds its receive by group, tag and sender, and those that agree in all three keep
//! their order. A send is complete once its data is on its way, which may need the receive.
//!
//! Whoever waits for a transfer moves all of them, and while nobody waits, a thread does. Both
//! poll, since no one sleep could end on shared memory, sockets and MPI alike.

mod link;
mod queues;

use std::collections::HashMap;
use std::panic::Location;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use podrun_layout::Instance;

use self::link::{Link, Remote};
use self::queues::{Envelope, Outcome, Queues, Request};
use crate::backoff::{Backoff, MAX_SLEEP};
use crate::call::{Call, CallKind};
use crate::element::Element;
use crate::error::{Error, Result};
use crate::group::Group;
use crate::hooks;
use crate::shm::{CHECK_INTERVAL, Endpoint, Rings};
use crate::transport::Disconnect;

/// Most transfers are waited for at once, so the thread leaves a new one alone for this long.
const HEAD_START: Duration = Duration::from_micros(200);

/// Sends and receives all messages of one instance.
pub struct Messenger {
    shared: Arc<Shared>,
    /// `None` after [`close`](Self::close), and where MPI allows no threads.
    thread: Mutex<Option<JoinHandle<()>>>,
}

struct Shared {
    endpoint: Arc<Endpoint>,
    state: Mutex<(Queues, Rings)>,
    ends: Mutex<HashMap<Instance, Disconnect>>,
    num_waiters: AtomicUsize,
    should_stop: AtomicBool,
}

/// A send or a receive. It goes on if this is dropped.
pub struct Transfer {
    shared: Arc<Shared>,
    call: Call,
    peers: Vec<Instance>,
    outcome: Arc<OnceLock<(Instance, Outcome)>>,
}

impl Messenger {
    /// Makes the one messenger of this instance, from any of its groups.
    pub fn new(group: &Group) -> Result<Self> {
        let endpoint = Arc::clone(&group.channel.endpoint);
        let second = || Error::InvalidArgument("this instance has a messenger; use that".into());
        let state = Mutex::new((Queues::default(), Rings::claim(&endpoint).ok_or_else(second)?));
        let (ends, num_waiters, should_stop) = Default::default();
        let shared = Arc::new(Shared { endpoint, state, ends, num_waiters, should_stop });
        let spawn = || {
            let shared = Arc::clone(&shared);
            thread::Builder::new().name("podrun-messages".into()).spawn(move || shared.run())
        };
        let thread = shared.endpoint.allows_threads().then(spawn).transpose().map_err(|error| {
            Error::Setup(format!("cannot start a thread for messages: {error}; check `ulimit -u`"))
        })?;
        Ok(Self { shared, thread: Mutex::new(thread) })
    }

    /// Begins to send `data`, which holds elements of `T`, to a member of `group`.
    pub fn send<T: Element>(
        &self,
        group: &Group,
        (to, tag): (Instance, i64),
        data: impl AsRef<[u8]> + Send + 'static,
    ) -> Result<Transfer> {
        let envelope = envelope::<T>(group, tag, data.as_ref().len());
        self.begin(group, envelope.call, vec![to], |queues, transfer| {
            let outcome = Arc::clone(&transfer.outcome);
            queues.add_send(to, Request { envelope, buffer: Box::new(data), outcome });
        })
    }

    /// Begins to fill `data` with a message of its type and length. Without `from`, any other
    /// member of `group` may send it.
    pub fn receive<T: Element>(
        &self,
        group: &Group,
        (from, tag): (Option<Instance>, i64),
        mut data: impl AsMut<[u8]> + Send + 'static,
    ) -> Result<Transfer> {
        let bytes = data.as_mut().len();
        let call = Call::new::<T>(CallKind::Receive { tag }, bytes / size_of::<T>());
        let others = group.members().iter().filter(|&&one| one != self.shared.endpoint.instance);
        let senders = from.map_or_else(|| others.copied().collect(), |from| vec![from]);
        self.begin(group, call, senders, |queues, transfer| {
            let (envelope, outcome) =
                (envelope::<T>(group, tag, bytes), Arc::clone(&transfer.outcome));
            let senders = transfer.peers.clone();
            queues.add_receive(senders, Request { envelope, buffer: Box::new(data), outcome });
        })
    }

    /// Gives the open sends up to `grace` to leave, and then stops the thread.
    pub fn close(&self, grace: Duration) {
        if let Some(thread) = lock(&self.thread).take() {
            self.shared.should_stop.store(true, Relaxed);
            thread.thread().unpark();
            let _ = thread.join();
        }
        let (start, mut backoff) = (Instant::now(), Backoff::new());
        while start.elapsed() < grace
            && lock(&self.shared.state).0.has_sends()
            && self.shared.advance_or_pause(&mut backoff).is_ok()
        {}
    }

    fn begin(
        &self,
        group: &Group,
        call: Call,
        peers: Vec<Instance>,
        add: impl FnOnce(&mut Queues, &Transfer),
    ) -> Result<Transfer> {
        crate::check_outside_micro_batch()?;
        self.shared.endpoint.check_not_failed()?;
        let nobody = || peers.is_empty().then(|| "the group has no other member".into());
        if let Some(why) = group.check_members(&peers).or_else(nobody) {
            return Err(Error::InvalidArgument(format!("{call}: {why}")));
        }
        self.shared.endpoint.counters().count_call();
        self.shared.endpoint.counters().trace.add(podrun_rendezvous::Activity::Call(call.0));
        let transfer =
            Transfer { shared: Arc::clone(&self.shared), call, peers, outcome: Arc::default() };
        add(&mut lock(&self.shared.state).0, &transfer);
        if !transfer.is_over() {
            lock(&self.thread).iter().for_each(|thread| thread.thread().unpark());
        }
        Ok(transfer)
    }
}

impl Drop for Messenger {
    fn drop(&mut self) {
        self.close(Duration::ZERO);
    }
}

impl Shared {
    fn run(&self) {
        let mut backoff = Backoff::new();
        while !self.should_stop.load(Relaxed) {
            if self.num_waiters.load(Relaxed) > 0 {
                thread::sleep(MAX_SLEEP);
            } else if lock(&self.state).0.peers().is_empty() {
                thread::park();
                thread::sleep(HEAD_START);
                backoff.note_change();
            } else if self.advance_or_pause(&mut backoff).is_err() {
                // The instance has failed, and its next call says why.
                return;
            }
        }
    }

    fn advance_or_pause(&self, backoff: &mut Backoff) -> Result<()> {
        match self.advance()? {
            true => backoff.note_change(),
            false => backoff.pause(),
        }
        Ok(())
    }

    /// Moves what can move without a wait. Returns whether there was anything.
    fn advance(&self) -> Result<bool> {
        self.endpoint.check_not_failed()?;
        let (queues, rings) = &mut *lock(&self.state);
        let (near, far): (Vec<_>, Vec<_>) =
            queues.peers().into_iter().partition(|peer| rings.here.contains(&peer.0));
        let both = serve(queues, rings, &near)
            .and_then(|has_moved| Ok(self.serve_other_hosts(queues, &far)? || has_moved));
        both.map_err(|error| self.endpoint.fail(error))
    }

    fn serve_other_hosts(&self, queues: &mut Queues, peers: &[Instance]) -> Result<bool> {
        if peers.is_empty() {
            return Ok(false);
        }
        let mut net = self.endpoint.net();
        net.is_shared = true;
        let unsent = net.flush().map_err(|error| {
            let instance = self.endpoint.instance;
            Error::Setup(format!(
                "instance {instance} cannot use the network for messages: {error}"
            ))
        })?;
        serve(queues, &mut Remote { net: &mut net, unsent, ends: &mut lock(&self.ends) }, peers)
    }
}

impl Transfer {
    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_over(&self) -> bool {
        self.outcome.get().is_some()
            || self.shared.advance().is_err()
            || self.outcome.get().is_some()
    }

    /// Returns the peer once the transfer is complete, or `None` if it still goes on after `limit`.
    /// An error fails this instance, as that of a collective does.
    #[track_caller]
    pub fn wait(&self, limit: Option<Duration>) -> Result<Option<Instance>> {
        let (Shared { endpoint, num_waiters, .. }, caller) = (&*self.shared, Location::caller());
        if self.outcome.get().is_none() {
            num_waiters.fetch_add(1, Relaxed);
            let waited = endpoint.waiting(|| self.advance_until_over(limit, caller));
            num_waiters.fetch_sub(1, Relaxed);
            waited?;
        }
        let Some(&(peer, ref outcome)) = self.outcome.get() else { return Ok(None) };
        Err(endpoint.fail(match outcome {
            Outcome::Done => return Ok(Some(peer)),
            Outcome::Lost(disconnect) => endpoint.loss(peer, disconnect.clone(), self.call),
            Outcome::Misfit(sent) => Error::Mismatch(format!(
                "a message does not fit its receive: instance {peer} in {sent}, instance {} in {} \
                 at {}; give both the same type and number of elements",
                endpoint.instance,
                self.call,
                hooks::site(caller)
            )),
        }))
    }

    fn advance_until_over(&self, limit: Option<Duration>, caller: &Location<'_>) -> Result<()> {
        let (start, mut backoff) = (Instant::now(), Backoff::new());
        let mut last_check = start;
        while self.outcome.get().is_none() && limit.is_none_or(|limit| start.elapsed() < limit) {
            if last_check.elapsed() > CHECK_INTERVAL {
                self.shared.endpoint.check_long_wait((self.call, caller), &self.peers)?;
                last_check = Instant::now();
            }
            self.shared.advance_or_pause(&mut backoff)?;
        }
        Ok(())
    }
}

fn serve(queues: &mut Queues, link: &mut impl Link, peers: &[Instance]) -> Result<bool> {
    peers.iter().try_fold(false, |has_moved, &peer| Ok(queues.serve(link, peer)? || has_moved))
}

fn envelope<T: Element>(group: &Group, tag: i64, bytes: usize) -> Envelope {
    let call = Call::new::<T>(CallKind::Send { tag }, bytes / size_of::<T>());
    Envelope { group: group.channel.id, call, bytes }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
