//! A host's one TCP port: takes other hosts' connections, and hands each to the instance it is for.
//!
//! They wait in that instance's *inlet*, a Unix socket. If it ends, they close, and so even a peer
//! of an instance that never joined learns of it.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io::{self, Write};
use std::net::{Shutdown, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use podrun_layout::Instance;
use podrun_net::{Door, Key, Secure, message};
use rustix::net::SendFlags;
use serde::{Deserialize, Serialize};

use crate::datagram;

const MEASURING_TIME: Duration = Duration::from_millis(300);
const MEASURING_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Serialize, Deserialize)]
pub(super) enum Hello {
    /// Instance `to` asks for what `from` sends it.
    Pull { run: u64, from: Instance, to: Instance },
    /// All that follows is read and dropped.
    Drain,
}

/// Open until it is dropped.
pub struct Switchboard {
    door: Door,
    inlets: Arc<Mutex<Inlets>>,
}

#[derive(Default)]
struct Inlets {
    /// Our end, and the instance's until it asks for it.
    open: HashMap<(u64, Instance), (Arc<OwnedFd>, Option<OwnedFd>)>,
    /// The last run that each instance has left.
    left: HashMap<Instance, u64>,
}

impl Inlets {
    fn get(
        &mut self,
        run: u64,
        owner: Instance,
    ) -> io::Result<&mut (Arc<OwnedFd>, Option<OwnedFd>)> {
        if self.left.get(&owner).is_some_and(|&left| left >= run) {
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

fn lock(inlets: &Mutex<Inlets>) -> MutexGuard<'_, Inlets> {
    inlets.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Switchboard {
    /// On a free port, for the host whose [`door`](super::Host::door) has this number.
    pub fn open(key: &Key, door: usize) -> io::Result<Self> {
        let inlets = Arc::new(Mutex::default());
        let shared = Arc::clone(&inlets);
        let admit = move |hello, secure| drop(connect(&shared, &hello, &secure));
        Ok(Self { door: Door::open(key.for_host(door), 0, admit)?, inlets })
    }

    /// That port.
    pub fn port(&self) -> u16 {
        self.door.port()
    }

    pub(crate) fn take_inlet(&self, run: u64, owner: Instance) -> io::Result<OwnedFd> {
        let inlet = lock(&self.inlets).get(run, owner)?.1.take();
        inlet.ok_or_else(|| io::Error::other("its connections were handed over before"))
    }

    /// Closes the connections for `owner` in `run` and the runs before it, now and later.
    pub(crate) fn close(&self, run: u64, owner: Instance) {
        let mut inlets = lock(&self.inlets);
        let left = inlets.left.entry(owner).or_default();
        *left = run.max(*left);
        inlets.open.retain(|&(its_run, instance), _| instance != owner || its_run > run);
    }
}

fn connect(inlets: &Mutex<Inlets>, hello: &Hello, secure: &Secure) -> io::Result<()> {
    let &Hello::Pull { run, from, to } = hello else {
        return io::copy(&mut secure.socket(), &mut io::sink()).map(drop);
    };
    let inlet = Arc::clone(&lock(inlets).get(run, from)?.0);
    datagram::send(inlet, &to, Some(secure.socket().as_fd()), SendFlags::empty())
}

/// The bytes per second that one stream carries to the switchboard with `door`.
pub fn measure_bandwidth(address: SocketAddr, key: &Key, door: usize) -> io::Result<f64> {
    let secure = podrun_net::knock(address, &key.for_host(door), MEASURING_PATIENCE);
    let mut secure = secure.map_err(|refusal| io::Error::other(refusal.to_string()))?;
    message::send(&mut secure.writer, &Hello::Drain)?;
    let mut socket = secure.socket();
    socket.set_write_timeout(Some(MEASURING_PATIENCE))?;
    socket.set_read_timeout(Some(6 * MEASURING_PATIENCE))?;
    let (start, chunk, mut sent) = (Instant::now(), vec![0; 128 << 10], 0);
    while start.elapsed() < MEASURING_TIME {
        sent += socket.write(&chunk)?;
    }
    // It hangs up when it has read all.
    socket.shutdown(Shutdown::Write)?;
    io::copy(&mut socket, &mut io::sink())?;
    Ok(sent as f64 / start.elapsed().as_secs_f64())
}
