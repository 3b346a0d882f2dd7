//! The TCP bootstrap: an all-gather of a few bytes through instance 0, before there is a job.

use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{io, thread};

use podrun_layout::{Instance, ranges};
use podrun_net::{ConnectError, Key, Listener, PortRange, SecureStream, message};

use crate::hooks;

/// Instance 0 tries this many ports, since some may be taken.
const PORTS: u16 = 8;
const WARNING_TIME: Duration = Duration::from_secs(60);
/// A scheduler may take long to start the last instance.
const START_TIMEOUT: Duration = Duration::from_secs(30 * 60);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const PAUSE: Duration = Duration::from_millis(100);

pub(super) enum TcpBootstrap {
    /// Instance 0, with its connections to the others in order.
    Root(Vec<SecureStream>),
    Client(SecureStream),
}

impl TcpBootstrap {
    pub fn open(
        (hosts, first_port, range): (&[String], u16, Option<PortRange>),
        key: &Key,
        instance: Instance,
        instances: usize,
    ) -> io::Result<Self> {
        let ports: Vec<_> = match range {
            Some(range) => range.cycle_from(first_port.into()).take(PORTS.into()).collect(),
            None => (0..PORTS).map(|offset| first_port.wrapping_add(offset).max(1024)).collect(),
        };
        if instance == Instance(0) {
            return accept_all(ports.into_iter(), key, instances).map(Self::Root);
        }
        let mut root = connect_to_root(hosts, &ports, key)?;
        message::send(&mut root.writer, &(instance.0, instances))?;
        // Instance 0 answers when all instances have connected.
        let mut timer = StartTimer::new();
        root.socket().set_read_timeout(Some(PAUSE))?;
        while root.socket().peek(&mut [0]).is_err_and(|error| would_block(&error)) {
            timer.check(None)?;
        }
        root.socket().set_read_timeout(None)?;
        message::receive::<()>(&mut root.reader).map_err(|_| left(0)).map(|()| Self::Client(root))
    }

    pub fn all_gather(&mut self, own: Vec<u8>) -> io::Result<Vec<Vec<u8>>> {
        let others = match self {
            Self::Root(others) => others,
            Self::Client(root) => {
                let sent = message::send(&mut root.writer, &own);
                return sent.and_then(|()| message::receive(&mut root.reader)).map_err(|_| left(0));
            }
        };
        let mut all = vec![own];
        for other in others.iter_mut() {
            all.push(message::receive(&mut other.reader).map_err(|_| left(all.len()))?);
        }
        broadcast(others, &all).map(|()| all)
    }
}

fn would_block(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted)
}

fn left(instance: usize) -> io::Error {
    io::Error::other(format!("instance {instance} left it before it had begun"))
}

fn broadcast(others: &mut [SecureStream], value: &impl serde::Serialize) -> io::Result<()> {
    let mut others = others.iter_mut().zip(1..);
    others.try_for_each(|(other, instance)| {
        message::send(&mut other.writer, value).map_err(|_| left(instance))
    })
}

fn accept_all(
    mut ports: impl Iterator<Item = u16>,
    key: &Key,
    instances: usize,
) -> io::Result<Vec<SecureStream>> {
    podrun_net::raise_open_file_limit(instances);
    let (sender, clients) = mpsc::channel::<((usize, usize), SecureStream)>();
    let open = |port| {
        let sender = sender.clone();
        Listener::open(*key, port, move |hello, connection| drop(sender.send((hello, connection))))
            .ok()
    };
    let taken = || {
        io::Error::other(format!("all {PORTS} ports for it are taken; set MASTER_PORT to another"))
    };
    let _listener = ports.find_map(open).ok_or_else(taken)?;
    let mut others: Vec<_> = (1..instances).map(|_| None).collect();
    let (mut timer, mut count) = (StartTimer::new(), 1);
    while count < instances {
        let Ok(((instance, size), connection)) = clients.recv_timeout(PAUSE) else {
            let missing: Vec<_> = (1..instances).filter(|&one| others[one - 1].is_none()).collect();
            timer.check(Some(format!("{} did not come", ranges::named("instance", &missing))))?;
            continue;
        };
        let slot = others
            .get_mut(instance.wrapping_sub(1))
            .filter(|slot| slot.is_none() && size == instances);
        let clash = || {
            format!(
                "a process came as instance {instance} of {size}, which does not fit the others; \
                 check their ranks"
            )
        };
        *slot.ok_or_else(|| io::Error::other(clash()))? = Some(connection);
        count += 1;
    }
    let mut others: Vec<_> = others.into_iter().flatten().collect();
    broadcast(&mut others, &()).map(|()| others)
}

fn connect_to_root(hosts: &[String], ports: &[u16], key: &Key) -> io::Result<SecureStream> {
    let mut timer = StartTimer::new();
    loop {
        // This resolves the names in each attempt, since a pod's name resolves only once it runs.
        let found = hosts.iter().flat_map(|host| (&**host, 0).to_socket_addrs()).flatten();
        let with_ports = |host: SocketAddr| ports.iter().map(move |&port| (host.ip(), port).into());
        let addresses: Vec<SocketAddr> = found.flat_map(with_ports).collect();
        let errors = match podrun_net::connect_to_any(&addresses, key, CONNECT_TIMEOUT) {
            Ok(connection) => return Ok(connection),
            Err(errors) => errors,
        };
        if errors.iter().any(|error| matches!(error, ConnectError::WrongSecret)) {
            return Err(io::Error::other(
                "instance 0 has another secret, as happens where hosts share no home directory; \
                 set PODRUN_SECRET to one random text of 16 characters or more on all of them",
            ));
        }
        let why = addresses.first().zip(errors.first());
        let why = why.map_or("the name does not resolve".into(), |(address, why)| {
            format!("{address}: {why}")
        });
        timer
            .check(Some(format!("instance 0 does not answer at {} ({why})", hosts.join(" or "))))?;
        thread::sleep((timer.start.elapsed() / 8).clamp(PAUSE / 10, 5 * PAUSE));
    }
}

struct StartTimer {
    start: Instant,
    has_warned: bool,
}

impl StartTimer {
    fn new() -> Self {
        Self { start: Instant::now(), has_warned: false }
    }

    /// Fails on a signal. With a `complaint`, also warns of it once, and fails after the timeout.
    fn check(&mut self, complaint: Option<String>) -> io::Result<()> {
        if let Some(what) = hooks::interruption() {
            return Err(io::Error::other(format!("this instance {what}")));
        }
        let Some(complaint) = complaint else { return Ok(()) };
        if self.start.elapsed() > START_TIMEOUT {
            return Err(io::Error::other(complaint));
        }
        if self.start.elapsed() > WARNING_TIME && !std::mem::replace(&mut self.has_warned, true) {
            eprintln!("podrun: warning: the job has not begun after {WARNING_TIME:?}: {complaint}");
        }
        Ok(())
    }
}
