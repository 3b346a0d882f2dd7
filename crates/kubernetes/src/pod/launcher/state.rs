//! What the threads of the launcher's pod share.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::Sender;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use podrun_console::Error;
use podrun_protocol::pods::{PodQuestion, PodSettings};
use podrun_record::Record;
use serde_bytes::ByteBuf;

use super::spool::Spool;
use crate::lock;
use crate::messages::{Bundle, Channel, FromPod, HandOver, Outcome, Position};

/// So much of each channel is kept. With more, a job that is not detached waits for its follower.
pub(super) const SPOOL_BYTES: usize = 16 << 20;

pub(super) struct Pod {
    /// A random id.
    pub id: u64,
    pub settings: PodSettings,
    /// The record that the launchers before this one have left.
    pub earlier: Mutex<Option<Record>>,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
pub(super) struct State {
    pub bundle: Option<Arc<Bundle>>,
    pub hand_over: HandOver,
    /// Whether the hand-over is known to be the newest, and no other launcher runs.
    pub may_launch: bool,
    /// Whether this pod's launcher has begun an attempt.
    pub has_started: bool,
    /// The hosts that a resize has asked for.
    pub wanted_hosts: usize,
    /// The hosts whose pods have admitted this one.
    pub controlled: BTreeSet<usize>,
    /// Whether a host's pod has admitted this one, and has had no bundle.
    pub has_met_new_host: bool,
    /// The signals that the launcher has yet to get.
    pub signals: Vec<i32>,
    /// Whether the user has sent one that ends a job.
    pub is_stopped: bool,
    pub outcome: Option<Outcome>,
    /// Whether the hosts' pods are to exit.
    pub is_over: bool,
    pub spools: [Spool; 3],
    pub follower: Follower,
}

#[derive(Default)]
pub(super) struct Follower {
    /// The stream of the newest one, with its number.
    pub stream: Option<(u64, UnixStream)>,
    pub last_contact: Option<Instant>,
    pub last_signal: u64,
    pub is_suspended: bool,
    pub is_closed: [bool; 2],
    /// Whether output no longer waits for it.
    pub is_given_up: bool,
    pub stdin: Option<Sender<(u64, ByteBuf)>>,
    pub stdin_taken: u64,
    pub stdin_written: u64,
    /// The open questions, and those that have their answer.
    pub questions: HashMap<PodQuestion, Option<Option<Error>>>,
    /// It follows the last output.
    pub last_message: Option<Arc<FromPod>>,
    pub has_collected: bool,
}

impl Pod {
    pub fn new() -> io::Result<Self> {
        let (id, settings) = (podrun_net::random_id()?, PodSettings::of_this_pod()?);
        let (earlier, state, changed) = Default::default();
        Ok(Self { id, settings, earlier, state, changed })
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// Also wakes those who wait.
    pub fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut self.state());
        self.changed.notify_all();
        result
    }

    pub fn wait_until(
        &self,
        timeout: Duration,
        is_so: impl Fn(&State) -> bool,
    ) -> MutexGuard<'_, State> {
        let waited = self.changed.wait_timeout_while(self.state(), timeout, |state| !is_so(state));
        waited.unwrap_or_else(PoisonError::into_inner).0
    }

    pub fn end_position(&self) -> Position {
        Position { pod: self.id, offsets: self.state().spools.each_ref().map(Spool::end) }
    }
}

impl State {
    pub fn is_detached(&self) -> bool {
        self.bundle.as_ref().is_some_and(|bundle| bundle.order.is_detached)
    }

    pub fn push(&mut self, channel: Channel, bytes: &[u8]) {
        let is_awaited = channel != Channel::Log && self.waits_for_follower();
        let spool = &mut self.spools[channel as usize];
        spool.push(bytes);
        if !is_awaited {
            spool.keep_last(SPOOL_BYTES);
        }
    }

    pub fn waits_for_follower(&self) -> bool {
        !self.is_detached() && !self.follower.is_given_up
    }

    pub fn signal(&mut self, signal: i32) {
        self.is_stopped |= podrun_process::signals::ENDING.contains(&signal);
        self.signals.push(signal);
    }

    /// Also wakes a launcher that is suspended.
    pub fn stop(&mut self, signal: i32) {
        self.signal(signal);
        self.signal(libc::SIGCONT);
    }

    /// Ends a job that has no launcher yet, or has the launcher end it.
    pub fn fail(&mut self, error: Error) {
        self.outcome.get_or_insert(Err(error));
        self.stop(libc::SIGTERM);
    }

    pub fn take_newer(&mut self, offered: Option<HandOver>) {
        let is_newer = |it: &HandOver| it.serial > self.hand_over.serial && !self.has_started;
        if let Some(hand_over) = offered.filter(is_newer) {
            self.hand_over = hand_over;
        }
    }
}
