//! Moves frames between instances that share no memory: by TCP, or by Open MPI.
//!
//! A *frame* is a string of bytes. Two instances have several *lanes*, in each of which frames keep
//! their order. Bytes move only while an instance is in a collective or a gradient step, or has a
//! message open. Each of those ends only when the transport has sent all its frames.

pub(crate) mod mpi;
mod tcp;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use podrun_layout::{Instance, ranges};
use podrun_log::debug;
use podrun_rendezvous::{Client, InstanceStatus, Network, StatusTable, TransportConfig};

pub(crate) use self::tcp::MAX_FRAME_BYTES;
use self::tcp::Tcp;
use crate::buffer::Buffer;
use crate::error::Error;

/// How long an instance that leaves tries to tell its peers why.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a collective that waits may keep the messages from the network.
const SHARED_TIMEOUT: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Lane(u8);

impl Lane {
    /// For two that send each other a frame in the same call.
    pub const PAIR: Self = Self(0);
    /// For a frame that gets no answer.
    pub const ONE_WAY: Self = Self(1);
    /// For the packets of messages, which belong to no collective.
    pub const MESSAGES: Self = Self(2);
    /// This carries nothing but its end.
    const WATCH: Self = Self(3);

    /// For pieces on their way to their owners.
    pub fn to_owner(number: usize) -> Self {
        Self(4 + 2 * number as u8)
    }

    /// For pieces that their owners pass on.
    pub fn from_owner(number: usize) -> Self {
        Self(5 + 2 * number as u8)
    }
}

pub(crate) type Route = (Instance, Lane);

/// What each transport implements. Only `sleep`, `close` and the first use of a route may wait.
pub(crate) trait Transport: Send {
    /// Prepares for frames from a route, so that its peer can begin to send.
    fn expect(&mut self, _from: Route) {}

    /// Sends `chunks` as one frame. It keeps a copy of what it cannot send at once.
    fn send(&mut self, to: Route, chunks: &[&[u8]]);

    /// Whether a further frame would be sent soon, and not pile up.
    fn has_room(&self, to: Route) -> bool;

    /// Sends what it can. Returns the routes that have something left.
    fn flush(&mut self) -> io::Result<Vec<Route>>;

    /// The next frame, if it has come.
    fn receive(&mut self, from: Route) -> Result<Option<Buffer>, Disconnect>;

    /// Fills `target` with the next frame. Until it returns true, call it with the same target.
    fn receive_into(&mut self, from: Route, target: &mut [u8]) -> Result<bool, Disconnect> {
        let Some(frame) = self.receive(from)? else { return Ok(false) };
        if frame.values::<u8>().len() != target.len() {
            return Err(Disconnect::Garbled);
        }
        target.copy_from_slice(frame.values());
        Ok(true)
    }

    /// Waits until more can be sent, or something comes from one of `routes`.
    fn sleep(&mut self, routes: &[Route], timeout: Duration) -> io::Result<()>;

    /// Whether it may be used while the program's own threads run.
    fn allows_threads(&self) -> bool {
        true
    }

    /// Tells all who may wait for this instance its `reason`, and sends nothing after that.
    fn close(&mut self, reason: &[u8]);
}

/// Why nothing more will come from a peer.
#[derive(Clone, Debug)]
pub(crate) enum Disconnect {
    Left,
    Failed(Error),
    Unreachable(String),
    /// A frame has failed its authentication.
    Tampered,
    /// A frame does not fit the protocol.
    Garbled,
}

impl Disconnect {
    fn of_reason(reason: &[u8]) -> Self {
        postcard::from_bytes(reason).map(Error::from_failure).map_or(Self::Left, Self::Failed)
    }
}

/// One instance's side of the network.
pub(crate) struct NetState {
    pub transport: Box<dyn Transport>,
    /// Whether messages use it too, so that a collective must not hold it for long.
    pub is_shared: bool,
    /// Another thread may have failed and closed the transport, which must not reconnect.
    pub is_closed: bool,
}

impl NetState {
    /// Sets up the job's transport. With MPI, this waits for all instances.
    pub fn open(
        network: &Arc<Network>,
        client: &Client,
        table: &Arc<StatusTable>,
        instance: Instance,
    ) -> io::Result<Self> {
        let transport: Box<dyn Transport> = match &network.transport {
            &TransportConfig::Tcp { key, is_encrypted } => {
                debug!("using TCP between {} hosts", network.hosts.len());
                Box::new(Tcp::new(instance, client.clone(), Arc::clone(network), key, is_encrypted))
            }
            TransportConfig::Mpi(_) if client.run > 1 => {
                return Err(io::Error::other(
                    "an earlier program of this instance has used Open MPI, which starts once; \
                     give `--transport tcp`",
                ));
            }
            TransportConfig::Mpi(library) => {
                debug!("using Open MPI ({library:?}) between {} hosts", network.hosts.len());
                let instances = network.hosts.last().map_or(1, |host| host.instances.end);
                let (counters, others) =
                    (table.counters(instance), (0..instances).filter(|&other| other != instance.0));
                counters.waits_for.set(&ranges::format(others.clone()));
                counters.waits_in.set(InstanceStatus::MPI_START);
                let started = mpi::start(library.as_deref(), instance, instances);
                counters.waits_in.set("");
                started?;
                let leads = |one: Instance| network.local_instances(one).start == one.0;
                let leaders = others.map(Instance).filter(|&other| leads(instance) && leads(other));
                let table = Arc::clone(table);
                Box::new(mpi::Mpi::new(leaders.collect(), move || table.mark_gone(instance))?)
            }
        };
        Ok(Self { transport, is_shared: false, is_closed: false })
    }

    /// See [`Transport::flush`]. Each turn on the network begins with this.
    pub fn flush(&mut self) -> io::Result<Vec<Route>> {
        if self.is_closed {
            Err(io::ErrorKind::NotConnected.into())
        } else {
            self.transport.flush()
        }
    }

    pub fn sleep(&mut self, routes: &[Route], timeout: Duration) -> io::Result<()> {
        let timeout = if self.is_shared { timeout.min(SHARED_TIMEOUT) } else { timeout };
        self.transport.sleep(routes, timeout)
    }

    /// Tells the peers that `instance` has left, and why if it has failed.
    pub fn close(&mut self, instance: Instance, failure: Option<&Error>) {
        let encode = |error: &Error| {
            let mut failure = error.to_failure(instance);
            failure.message = failure.message.chars().take(4096).collect();
            postcard::to_stdvec(&failure).ok()
        };
        self.is_closed = true;
        self.transport.close(&failure.and_then(encode).unwrap_or_default());
    }
}
