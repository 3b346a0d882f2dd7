//! Frames over Open MPI, so that the cluster's own fabric carries them. An instance is its rank.
//! A frame's first byte is its lane.
//!
//! MPI belongs to the process, and may be finalized by the program. So the state is the process's.

mod library;

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{io, process};

use podrun_layout::Instance;

use self::library::{Communicator, Pending};
use super::{CLOSE_TIMEOUT, Disconnect, Lane, Route, Transport};
use crate::backoff::Backoff;
use crate::buffer::Buffer;

pub(crate) const MAX_FRAME_BYTES: usize = 128 << 10;
/// Above 64 KiB, Open MPI's TCP asks the receiver first, which cost half of a 1 Gbit/s link.
pub(crate) const PIECE_BYTES: usize = 60 << 10;
/// The frames of one route that may be unsent.
const SENDS: usize = 32;
/// Receives that are posted ahead, so that many frames can be on their way at once.
const RECEIVES: usize = 64;

static STATE: Mutex<Option<MpiState>> = Mutex::new(None);
static IS_FINALIZED: AtomicBool = AtomicBool::new(false);

struct MpiState {
    communicator: Communicator,
    process_id: u32,
    /// The posted receives, in the order in which MPI matches them.
    receives: VecDeque<Option<Pending<Vec<u8>>>>,
    sends: HashMap<Route, VecDeque<Option<Pending<Buffer>>>>,
    /// The pipelines' windows bound the number of these frames.
    inbox: HashMap<Route, VecDeque<Buffer>>,
    ends: HashMap<Instance, Disconnect>,
    /// The instances that may wait for this one.
    peers: BTreeSet<Instance>,
    failure: Option<io::Error>,
    /// MPI cannot sleep until a message comes.
    backoff: Backoff,
    /// Tells this host's instances that we have left.
    on_leaving: Option<Box<dyn FnOnce() + Send>>,
}

fn with_state<T>(work: impl FnOnce(&mut MpiState) -> io::Result<T>) -> io::Result<T> {
    let mut state = STATE.lock().unwrap_or_else(PoisonError::into_inner);
    let finalized = || io::Error::other("the program has finalized MPI");
    work(state.as_mut().ok_or_else(finalized)?)
}

/// Joins the ranks of `mpirun`, as `instance` of `instances`. It waits for all of them.
pub(crate) fn start(
    library: Option<&Path>,
    instance: Instance,
    instances: usize,
) -> io::Result<()> {
    let mut state = STATE.lock().unwrap_or_else(PoisonError::into_inner);
    if state.is_some() || IS_FINALIZED.load(SeqCst) {
        return Ok(());
    }
    let communicator = Communicator::start(library)?;
    let (rank, size) = communicator.rank_and_size()?;
    if (rank, size) != (instance.0, instances) {
        return Err(io::Error::other(format!(
            "Open MPI takes instance {instance} of {instances} for rank {rank} of {size}; \
             put the library that belongs to mpirun first in LD_LIBRARY_PATH"
        )));
    }
    let (receives, sends, inbox, ends, peers, failure, on_leaving) = Default::default();
    let (process_id, backoff) = (process::id(), Backoff::new());
    *state = Some(MpiState {
        communicator,
        process_id,
        receives,
        sends,
        inbox,
        ends,
        peers,
        failure,
        backoff,
        on_leaving,
    });
    Ok(())
}

pub(crate) fn all_gather(own: &[u8]) -> io::Result<Vec<u8>> {
    with_state(|state| state.communicator.all_gather(own))
}

/// MPI must not be finalized in a forked child, or while another thread is in a collective.
fn may_finalize() -> bool {
    STATE
        .try_lock()
        .is_ok_and(|state| state.as_ref().is_some_and(|one| one.process_id == process::id()))
}

/// Runs when MPI is finalized. That waits for all ranks, so those who wait for us must fail first.
fn leave() {
    IS_FINALIZED.store(true, SeqCst);
    let Some(mut state) = STATE.try_lock().ok().and_then(|mut state| state.take()) else { return };
    state.on_leaving.take().into_iter().for_each(|tell| tell());
    state.close(&[]);
    state.receives.drain(..).flatten().for_each(|receive| state.communicator.cancel(receive));
}

impl MpiState {
    fn send(&mut self, route @ (peer, lane): Route, chunks: &[&[u8]]) {
        self.backoff.note_change();
        let lane = [lane.0];
        let frame = Buffer::of(&[&[&lane[..]], chunks].concat());
        match self.communicator.send(peer.0, frame) {
            Ok(pending) => self.sends.entry(route).or_default().push_back(Some(pending)),
            Err(error) => self.failure = Some(error),
        }
    }

    /// Returns whether anything has completed.
    fn poll(&mut self) -> io::Result<bool> {
        self.failure.take().map_or(Ok(()), Err)?;
        let (communicator, mut has_changed) = (&self.communicator, false);
        while self.receives.len() < RECEIVES {
            self.receives.push_back(Some(communicator.receive(vec![0; 1 + MAX_FRAME_BYTES])?));
        }
        while let Some((buffer, rank, len)) = communicator.test(&mut self.receives[0])? {
            let (peer, lane, frame) = (Instance(rank), Lane(buffer[0]), &buffer[1..len.max(1)]);
            match lane {
                Lane::WATCH => _ = self.ends.entry(peer).or_insert(Disconnect::of_reason(frame)),
                _ => self.inbox.entry((peer, lane)).or_default().push_back(Buffer::of(&[frame])),
            }
            self.receives.pop_front();
            self.receives.push_back(Some(communicator.receive(buffer)?));
            has_changed = true;
        }
        for sends in self.sends.values_mut() {
            while let Some(first) = sends.front_mut()
                && communicator.test(first)?.is_some()
            {
                sends.pop_front();
                has_changed = true;
            }
        }
        self.sends.retain(|_, sends| !sends.is_empty());
        Ok(has_changed)
    }

    fn sleep(&mut self, timeout: Duration) -> io::Result<()> {
        let start = Instant::now();
        while !self.poll()? {
            if start.elapsed() >= timeout {
                return Ok(());
            }
            self.backoff.pause();
        }
        self.backoff.note_change();
        Ok(())
    }

    fn close(&mut self, reason: &[u8]) {
        for peer in std::mem::take(&mut self.peers) {
            self.send((peer, Lane::WATCH), &[reason]);
        }
        let start = Instant::now();
        while !self.sends.is_empty()
            && let Some(timeout) = CLOSE_TIMEOUT.checked_sub(start.elapsed())
            && self.sleep(timeout).is_ok()
        {}
    }
}

/// The handle of the process's one instance.
pub(crate) struct Mpi;

impl Mpi {
    /// `peers` get a close frame when this instance leaves, even if it never sent them another.
    pub fn new(
        peers: BTreeSet<Instance>,
        on_leaving: impl FnOnce() + Send + 'static,
    ) -> io::Result<Self> {
        with_state(|state| {
            if state.on_leaving.replace(Box::new(on_leaving)).is_some() {
                return Err(io::Error::other(
                    "a process can join once over MPI; use `--transport tcp`",
                ));
            }
            state.peers = peers;
            Ok(Self)
        })
    }
}

// If MPI is finalized, `flush` reports that.
impl Transport for Mpi {
    fn send(&mut self, to: Route, chunks: &[&[u8]]) {
        let _ = with_state(|state| {
            state.send(to, chunks);
            Ok(state.peers.insert(to.0))
        });
    }

    fn has_room(&self, to: Route) -> bool {
        let has_room = |state: &MpiState| {
            state.sends.get(&to).map_or(0, VecDeque::len) < SENDS || state.ends.contains_key(&to.0)
        };
        with_state(|state| Ok(has_room(state))).unwrap_or(false)
    }

    fn flush(&mut self) -> io::Result<Vec<Route>> {
        with_state(|state| {
            state.poll()?;
            let routes = state.sends.keys().filter(|(peer, _)| !state.ends.contains_key(peer));
            Ok(routes.copied().collect())
        })
    }

    fn receive(&mut self, from: Route) -> Result<Option<Buffer>, Disconnect> {
        let next = with_state(|state| {
            let frame = state.inbox.get_mut(&from).and_then(VecDeque::pop_front);
            let end = state.ends.get(&from.0).filter(|_| frame.is_none());
            Ok(end.cloned().map_or(Ok(frame), Err))
        });
        next.unwrap_or(Ok(None))
    }

    fn sleep(&mut self, _: &[Route], timeout: Duration) -> io::Result<()> {
        with_state(|state| state.sleep(timeout))
    }

    fn allows_threads(&self) -> bool {
        with_state(|state| state.communicator.allows_threads()).unwrap_or(false)
    }

    fn close(&mut self, reason: &[u8]) {
        if let Some(state) = STATE.lock().unwrap_or_else(PoisonError::into_inner).as_mut() {
            state.close(reason);
        }
    }
}
