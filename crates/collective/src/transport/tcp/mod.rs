//! Frames over TCP.
//!
//! Each direction of a lane has a connection of its own, which the *receiver* makes. So a waiter
//! has a socket on which it sees its peer's end, after all that the peer sent. And nobody closes a
//! socket with unread bytes in it, which would destroy those that are still on their way out.
//!
//! [`Lane::PAIR`] is one connection for both directions, which the lower instance makes. Its frames
//! then carry each other's acknowledgements, which halves the packets of a small call. Whoever has
//! to wait for a peer's connection, or for room in one, sees that peer's end on [`Lane::WATCH`].

mod connection;
mod framing;

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::net::TcpStream;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use podrun_layout::Instance;
use podrun_log::debug;
use podrun_net::{ConnectError, Key, Secret, message};
use podrun_rendezvous::{Caller, Client, Hello, Network, datagram};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{self, Shutdown, sockopt};

use self::connection::{Connection, disconnect, is_closed_by_peer};
pub(crate) use self::framing::MAX_FRAME_BYTES;
use super::{CLOSE_TIMEOUT, Disconnect, Lane, Route, Transport};
use crate::buffer::Buffer;

/// Keep-alive probes begin after this idle time.
const IDLE_TIME: Duration = Duration::from_secs(5);
/// These are the largest values that Linux accepts.
const MAX_PROBES: u64 = 127;
const MAX_PROBE_INTERVAL_SECS: u64 = 32_767;
const SOCKETS_PER_HOST: usize = 8;

/// A route, and whether this instance makes the connection.
type Id = (Route, bool);

pub(crate) struct Tcp {
    instance: Instance,
    client: Client,
    network: Arc<Network>,
    key: Key,
    is_encrypted: bool,
    accept_queue: Option<OwnedFd>,
    connections: HashMap<Id, Connection>,
    /// The connections that have frames to send.
    unsent: Vec<Id>,
    /// Whether a connection has been wanted that its peer had not made yet.
    should_accept: bool,
    /// The peers to which a connection has failed. The next would take as long to do so.
    lost: HashMap<Instance, Disconnect>,
}

impl Tcp {
    pub fn new(
        instance: Instance,
        client: Client,
        network: Arc<Network>,
        key: Key,
        is_encrypted: bool,
    ) -> Self {
        podrun_net::raise_open_file_limit(SOCKETS_PER_HOST * network.hosts.len());
        let (accept_queue, connections, unsent, should_accept, lost) = Default::default();
        Self {
            instance,
            client,
            network,
            key,
            is_encrypted,
            accept_queue,
            connections,
            unsent,
            should_accept,
            lost,
        }
    }

    fn incoming(&self, route @ (peer, lane): Route) -> Id {
        (route, lane != Lane::PAIR || self.instance < peer)
    }

    fn outgoing(&self, route @ (peer, lane): Route) -> Id {
        (route, lane == Lane::PAIR && self.instance < peer)
    }

    fn open(&mut self, id @ ((peer, lane), is_ours): Id) -> &mut Connection {
        if !self.connections.contains_key(&id) {
            let mut connection = Connection::new(self.is_encrypted);
            if is_ours {
                match self.lost.get(&peer).cloned().map_or_else(|| self.connect(id.0), Err) {
                    Ok((stream, secret)) => {
                        avoid_pacing(&stream, &self.network);
                        connection.attach(stream, secret, true);
                    }
                    Err(end) => {
                        connection.stop_sending();
                        connection.end = Some(self.lost.entry(peer).or_insert(end).clone());
                    }
                }
            }
            self.connections.insert(id, connection);
            // While this instance connects to many, theirs must not pile up in the router. An error
            // shows again in `flush`.
            self.should_accept |= self.accept().is_err();
            self.watch(id);
            debug!("opened lane {lane:?} with instance {peer}");
        }
        let connection = self.connections.get_mut(&id).expect("it is there");
        self.should_accept |= connection.stream.is_none() && connection.end.is_none();
        connection
    }

    /// Opens the watch where `id` needs one. Messages have a connection of each direction open.
    fn watch(&mut self, ((peer, lane), is_ours): Id) {
        if lane == Lane::PAIR || !(is_ours || lane == Lane::MESSAGES) {
            self.open(((peer, Lane::WATCH), true));
        }
    }

    fn connect(&self, (peer, lane): Route) -> Result<(TcpStream, Option<Secret>), Disconnect> {
        let host = self.network.host_of(peer);
        let (key, timeout) = (self.key.for_host(host.id), self.network.link_timeout());
        let attempt = |time| podrun_net::connect_to_any(&host.addresses, &key, time);
        let is_closed = |error: &ConnectError| match error {
            ConnectError::Unreachable(error) => Some(is_closed_by_peer(error)),
            _ => None,
        };
        let is_outage = |error: &ConnectError| is_closed(error) == Some(false);
        let connected = podrun_net::retry(timeout, attempt, |all| all.iter().any(is_outage));
        let mut connection = connected.map_err(|errors| {
            // The host's router listens from the job's start, and closes when the host is done.
            if errors.iter().all(|error| is_closed(error) == Some(true)) {
                return Disconnect::Left;
            }
            Disconnect::Unreachable(podrun_net::describe_errors(&host.addresses, &errors))
        })?;
        debug!("connected to instance {peer} at {:?}", connection.socket().peer_addr().ok());
        let secret = self.is_encrypted.then(podrun_net::random_bytes).transpose();
        let secret = secret.map_err(disconnect)?;
        let caller = Caller { instance: self.instance, lane: lane.0, secret };
        let hello = Hello::Connect { run: self.client.run, to: peer, caller };
        let stream = message::send(&mut connection.writer, &hello)
            .and_then(|()| with_keepalive(connection.socket(), timeout));
        Ok((stream.map_err(disconnect)?, secret))
    }

    fn accept_queue(&mut self) -> io::Result<&OwnedFd> {
        let queue = match self.accept_queue.take() {
            Some(queue) => queue,
            None => {
                let queue = self.client.accept_queue(self.instance)?;
                rustix::io::ioctl_fionbio(&queue, true).map(|()| queue)?
            }
        };
        Ok(self.accept_queue.insert(queue))
    }

    fn accept(&mut self) -> io::Result<()> {
        while let Ok(received) = datagram::receive(self.accept_queue()?) {
            // The host's router has closed, so no further peer can connect.
            let Ok(Caller { instance, lane, secret }) = postcard::from_bytes(&received.bytes)
            else {
                return Err(ErrorKind::BrokenPipe.into());
            };
            let stream = received.descriptor.ok_or_else(datagram::too_many_files)?;
            avoid_pacing(&stream, &self.network);
            debug!("accepted a connection from instance {instance}");
            let entry = self.connections.entry(((instance, Lane(lane)), false));
            let connection = entry.or_insert_with(|| Connection::new(self.is_encrypted));
            connection.attach(stream.into(), secret, false);
        }
        Ok(())
    }

    /// Tells peers that connect from now on the `reason`, or they would blame this instance.
    fn answer_callers(&mut self, reason: &[u8]) -> io::Result<()> {
        let (queue, reason) = (self.accept_queue()?.try_clone()?, reason.to_vec());
        let answer = move || -> Option<()> {
            loop {
                retry_on_intr(|| poll(&mut [PollFd::new(&queue, PollFlags::IN)], None)).ok()?;
                let received = datagram::receive(&queue).ok()?;
                let Caller { secret, .. } = postcard::from_bytes(&received.bytes).ok()?;
                let mut connection = Connection::new(secret.is_some());
                connection.attach(received.descriptor?.into(), secret, false);
                connection.send(&[&reason], true);
                connection.stop_sending();
            }
        };
        thread::Builder::new().name("podrun-failed".into()).spawn(answer).map(drop)
    }

    fn send_on(&mut self, id: Id, chunks: &[&[u8]], is_last: bool) {
        let connection = self.open(id);
        let was_empty = connection.writer.is_empty();
        connection.send(chunks, is_last);
        if was_empty && !connection.writer.is_empty() {
            self.unsent.push(id);
        }
    }

    /// Ends what waits on `id` in vain. Returns whether there was any such thing.
    fn follow_watch(&mut self, id @ ((peer, _), _): Id, is_read: bool) -> bool {
        let watch = self.connections.get(&((peer, Lane::WATCH), true));
        let Some(end) = watch.and_then(|watch| watch.end.clone()) else { return false };
        let Some(connection) = self.connections.get_mut(&id) else { return false };
        if !is_read {
            connection.stop_sending();
        } else if connection.stream.is_some() && matches!(end, Disconnect::Left) {
            // The peer's last frames may still be on their way.
            return false;
        } else {
            connection.end.get_or_insert(end);
        }
        true
    }
}

impl Transport for Tcp {
    fn expect(&mut self, from: Route) {
        self.open(self.incoming(from));
    }

    fn send(&mut self, to: Route, chunks: &[&[u8]]) {
        // The peer may have made the connection before this instance has come to use it.
        self.watch(self.outgoing(to));
        self.send_on(self.outgoing(to), chunks, false);
    }

    fn has_room(&self, to: Route) -> bool {
        self.connections.get(&self.outgoing(to)).is_none_or(|one| one.writer.is_empty())
    }

    fn flush(&mut self) -> io::Result<Vec<Route>> {
        if std::mem::take(&mut self.should_accept) {
            self.accept()?;
        }
        self.unsent.retain(|id| {
            let connection = self.connections.get_mut(id).expect("it has frames");
            connection.write();
            self.should_accept |= connection.stream.is_none();
            !connection.writer.is_empty()
        });
        Ok(self.unsent.iter().map(|&(route, _)| route).collect())
    }

    fn receive(&mut self, from: Route) -> Result<Option<Buffer>, Disconnect> {
        self.open(self.incoming(from)).receive(|reader, socket| reader.read(socket))
    }

    fn receive_into(&mut self, from: Route, target: &mut [u8]) -> Result<bool, Disconnect> {
        let connection = self.open(self.incoming(from));
        Ok(connection.receive(|reader, socket| reader.read_into(socket, target))?.is_some())
    }

    fn sleep(&mut self, routes: &[Route], timeout: Duration) -> io::Result<()> {
        let read = routes.iter().map(|&route| (self.incoming(route), true));
        let mut awaited: Vec<_> = read.chain(self.unsent.iter().map(|&id| (id, false))).collect();
        if awaited.iter().any(|&(id, is_read)| self.follow_watch(id, is_read)) {
            return Ok(());
        }
        let watches = awaited.iter().map(|&(((peer, _), _), _)| ((peer, Lane::WATCH), true));
        let is_live = |id: &Id| self.connections.get(id).is_some_and(|one| one.end.is_none());
        let watches: Vec<_> = watches.filter(is_live).collect();
        awaited.extend(watches.iter().map(|&id| (id, true)));
        self.accept_queue()?;
        let to_poll = |(id, is_read): &(Id, bool)| {
            let stream = self.connections.get(id).and_then(|one| one.stream.as_ref());
            let socket = stream.map(AsFd::as_fd).or(self.accept_queue.as_ref().map(AsFd::as_fd));
            let flags = if *is_read || stream.is_none() { PollFlags::IN } else { PollFlags::OUT };
            PollFd::from_borrowed_fd(socket.expect("the queue is open"), flags)
        };
        let mut polled: Vec<_> = awaited.iter().map(to_poll).collect();
        match poll(&mut polled, Timespec::try_from(timeout).ok().as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        let of_watches = watches.iter().zip(&polled[polled.len() - watches.len()..]);
        let ready: Vec<_> = of_watches.filter(|(_, one)| !one.revents().is_empty()).collect();
        for id in ready.into_iter().map(|(&id, _)| id).collect::<Vec<_>>() {
            let _ = self.receive(id.0);
        }
        Ok(())
    }

    fn close(&mut self, reason: &[u8]) {
        let is_answered = !reason.is_empty() && self.answer_callers(reason).is_ok();
        if !is_answered {
            // This refuses the peers that connect from now on.
            let _ = self.accept_queue().map(|queue| net::shutdown(queue, Shutdown::Read));
            let _ = self.accept();
        }
        self.connections.retain(|&((_, lane), is_ours), connection| {
            connection.stream.is_some() && (lane == Lane::PAIR || !is_ours)
        });
        self.unsent.retain(|id| self.connections.contains_key(id));
        self.should_accept = false;
        for id in self.connections.keys().copied().collect::<Vec<_>>() {
            self.send_on(id, &[reason], true);
        }
        let start = Instant::now();
        while self.flush().is_ok_and(|unsent| !unsent.is_empty())
            && let Some(timeout) = CLOSE_TIMEOUT.checked_sub(start.elapsed())
            && self.sleep(&[], timeout).is_ok()
        {}
        // They stay open, since to close one with unread bytes would destroy the reason.
        self.connections.values_mut().for_each(Connection::stop_sending);
    }
}

/// BBR paces each packet by a timer, which on a short link costs a fifth of the speed. Any other
/// choice of the host's stays, and so does BBR between distant hosts, where it copes best with loss.
fn avoid_pacing(socket: impl AsFd, network: &Network) {
    let is_paced = || sockopt::tcp_congestion(&socket).is_ok_and(|name| name.starts_with("bbr"));
    if network.is_near() == Some(true) && is_paced() {
        // Any user may choose Reno.
        let _ =
            ["cubic", "reno"].iter().find(|it| sockopt::set_tcp_congestion(&socket, it).is_ok());
    }
}

/// A copy of `socket` that fails if the other host is silent for `timeout`.
fn with_keepalive(socket: &TcpStream, timeout: Duration) -> io::Result<TcpStream> {
    let secs = timeout.saturating_sub(IDLE_TIME).as_secs().max(1);
    let interval_secs = secs.div_ceil(MAX_PROBES).min(MAX_PROBE_INTERVAL_SECS);
    sockopt::set_tcp_keepidle(socket, IDLE_TIME)?;
    sockopt::set_tcp_keepintvl(socket, Duration::from_secs(interval_secs))?;
    sockopt::set_tcp_keepcnt(socket, secs.div_ceil(interval_secs).min(MAX_PROBES) as u32)?;
    sockopt::set_socket_keepalive(socket, true)?;
    socket.try_clone()
}
