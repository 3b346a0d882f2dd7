//! A host's one TCP port: accepts other hosts' connections, and routes each to its instance.
//!
//! Connections wait in the instance's *accept queue*, a Unix socket. When the instance exits they
//! close, so a peer notices even an instance that never joined.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io::{self, Write};
use std::net::{Shutdown, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use podrun_layout::Instance;
use podrun_net::{Key, Listener, PortRange, Secret, SecureStream, message};
use rustix::net::SendFlags;
use serde::{Deserialize, Serialize};

use crate::datagram;
use crate::regrouping::group_of;

const MEASURING_TIME: Duration = Duration::from_millis(300);
const MEASURING_TIMEOUT: Duration = Duration::from_secs(10);

/// The first message on a connection to a [`Router`].
#[derive(Serialize, Deserialize)]
#[expect(missing_docs, reason = "each variant describes its fields")]
pub enum Hello {
    /// The connection is for instance `to`.
    Connect { run: u64, to: Instance, caller: Caller },
    /// The router reads and drops all that follows. This is used to measure bandwidth.
    Drain,
}

/// What an instance gets with a connection from its accept queue.
#[derive(Serialize, Deserialize)]
pub struct Caller {
    /// The instance that has connected.
    pub instance: Instance,
    /// Which of the two instances' connections it is.
    pub lane: u8,
    /// With this, all that follows is encrypted.
    pub secret: Option<Secret>,
}

/// Accepts and routes connections until it is dropped.
pub struct Router {
    listener: Listener,
    queues: Arc<Mutex<AcceptQueues>>,
}

#[derive(Default)]
struct AcceptQueues {
    /// For each run and instance: the router's end, and the instance's end until it is handed over.
    open: HashMap<(u64, Instance), (Arc<OwnedFd>, Option<OwnedFd>)>,
    /// The last run that each instance of each group has left.
    left: HashMap<(u64, Instance), u64>,
}

impl AcceptQueues {
    fn get(
        &mut self,
        run: u64,
        owner: Instance,
    ) -> io::Result<&mut (Arc<OwnedFd>, Option<OwnedFd>)> {
        if self.left.get(&(group_of(run), owner)).is_some_and(|&left| left >= run) {
            return Err(io::Error::other(format!("instance {owner} has left")));
        }
        Ok(match self.open.entry((run, owner)) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let (ours, theirs) = datagram::pair()?;
                entry.insert((Arc::new(ours), Some(theirs)))
            }
        })
    }
}

fn lock(queues: &Mutex<AcceptQueues>) -> MutexGuard<'_, AcceptQueues> {
    queues.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Router {
    /// Listens on a free port, for the host with this [`id`](crate::NetworkHost::id).
    pub fn open(key: &Key, host_id: usize, ports: Option<PortRange>) -> io::Result<Self> {
        let queues = Arc::new(Mutex::default());
        let shared = Arc::clone(&queues);
        let admit = move |hello, connection| drop(route(&shared, &hello, &connection));
        Ok(Self { listener: Listener::open_in(key.for_host(host_id), ports, admit)?, queues })
    }

    /// The port on which the router listens.
    pub fn port(&self) -> u16 {
        self.listener.port()
    }

    pub(crate) fn take_accept_queue(&self, run: u64, owner: Instance) -> io::Result<OwnedFd> {
        let accept_queue = lock(&self.queues).get(run, owner)?.1.take();
        accept_queue.ok_or_else(|| io::Error::other("its connections were handed over before"))
    }

    /// Closes the connections for `owner` in `run` and the runs before it, now and later.
    pub(crate) fn close(&self, run: u64, owner: Instance) {
        let mut queues = lock(&self.queues);
        let left = queues.left.entry((group_of(run), owner)).or_default();
        *left = run.max(*left);
        let closed = (group_of(run) << 32)..=run;
        queues.open.retain(|(run, instance), _| *instance != owner || !closed.contains(run));
    }

    /// Lets a replacement of `owner` get connections in the runs after `run`.
    pub(crate) fn reopen_after(&self, run: u64, owner: Instance) {
        lock(&self.queues).left.insert((0, owner), run);
    }
}

fn route(queues: &Mutex<AcceptQueues>, hello: &Hello, connection: &SecureStream) -> io::Result<()> {
    let Hello::Connect { run, to, caller } = hello else {
        return io::copy(&mut connection.socket(), &mut io::sink()).map(drop);
    };
    let accept_queue = Arc::clone(&lock(queues).get(*run, *to)?.0);
    datagram::send(accept_queue, caller, Some(connection.socket().as_fd()), SendFlags::empty())
}

/// The bytes per second that one stream carries to the router of host `host_id`.
pub fn measure_bandwidth(address: SocketAddr, key: &Key, host_id: usize) -> io::Result<f64> {
    let connection = podrun_net::connect(address, &key.for_host(host_id), MEASURING_TIMEOUT);
    let mut connection = connection.map_err(|error| io::Error::other(error.to_string()))?;
    message::send(&mut connection.writer, &Hello::Drain)?;
    let mut socket = connection.socket();
    socket.set_write_timeout(Some(MEASURING_TIMEOUT))?;
    socket.set_read_timeout(Some(6 * MEASURING_TIMEOUT))?;
    let (start, chunk, mut sent) = (Instant::now(), vec![0; 128 << 10], 0);
    while start.elapsed() < MEASURING_TIME {
        sent += socket.write(&chunk)?;
    }
    // The router closes the connection when it has read everything.
    socket.shutdown(Shutdown::Write)?;
    io::copy(&mut socket, &mut io::sink())?;
    Ok(sent as f64 / start.elapsed().as_secs_f64())
}
