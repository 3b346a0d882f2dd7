//! Frames over TCP.
//!
//! Each direction has a connection of its own, which the *receiver* makes. So a waiter always has a
//! socket on which it sees its peer's end, after all that the peer sent. And nobody closes a socket
//! with unread bytes in it, which would destroy those that are still on their way out.

use std::collections::{HashMap, VecDeque};
use std::io::{self, ErrorKind, Read};
use std::net::TcpStream;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use podrun_layout::Instance;
use podrun_log::debug;
use podrun_net::{ConnectError, Key, message};
use podrun_rendezvous::{Client, Hello, Network, datagram};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, SendFlags, Shutdown, sockopt};

use super::frame::Decoder;
use super::{CLOSE_TIMEOUT, Disconnect, Frame, FrameIo, ReceivedFrames, Traffic};

/// Keep-alive probes begin after this idle time.
const IDLE_TIME: Duration = Duration::from_secs(5);
/// These are the largest values that Linux accepts.
const MAX_PROBES: u64 = 127;
const MAX_PROBE_INTERVAL_SECS: u64 = 32_767;

pub(crate) struct Tcp {
    instance: Instance,
    client: Client,
    network: Arc<Network>,
    key: Key,
    accept_queue: Option<OwnedFd>,
    /// A connection is `None` once it has ended.
    incoming: HashMap<Instance, Option<(TcpStream, Decoder)>>,
    outgoing: HashMap<Instance, Outgoing>,
}

#[derive(Default)]
struct Outgoing {
    /// This is `None` until the peer has connected.
    stream: Option<TcpStream>,
    unsent: VecDeque<Arc<Frame>>,
    /// How much of the first unsent frame has been sent.
    bytes_sent: usize,
}

impl Outgoing {
    fn write(&mut self) {
        self.write_by(|stream, bytes| {
            net::send(stream, bytes, SendFlags::NOSIGNAL | SendFlags::DONTWAIT)
        });
    }

    fn write_by(&mut self, mut send: impl FnMut(&TcpStream, &[u8]) -> Result<usize, Errno>) {
        while let (Some(stream), Some(frame)) = (&self.stream, self.unsent.front()) {
            let rest = &frame.bytes()[self.bytes_sent..];
            match send(stream, rest) {
                Ok(len) if len < rest.len() => return self.bytes_sent += len,
                Ok(_) => {}
                // A lack of memory in the kernel passes, and leaves the connection whole.
                Err(Errno::AGAIN | Errno::INTR | Errno::NOBUFS | Errno::NOMEM) => return,
                // No frame may follow a gap. The peer sees the stream end, and if it is gone
                // itself, the incoming connection reports that.
                Err(error) => {
                    debug!("cannot send: {error}");
                    let _ = net::shutdown(stream, Shutdown::Write);
                }
            }
            self.unsent.pop_front();
            self.bytes_sent = 0;
        }
    }

    fn awaited(&self) -> Option<&TcpStream> {
        self.stream.as_ref().filter(|_| !self.unsent.is_empty())
    }
}

#[derive(Clone, Copy)]
enum Ready {
    AcceptQueue,
    Incoming(Instance),
    Outgoing(Instance),
}

impl Tcp {
    pub fn new(instance: Instance, client: Client, network: Arc<Network>, key: Key) -> Self {
        podrun_net::raise_open_file_limit(2 * network.hosts.len());
        let (accept_queue, incoming, outgoing) = Default::default();
        Self { instance, client, network, key, accept_queue, incoming, outgoing }
    }

    fn connect(&self, peer: Instance) -> Result<TcpStream, Disconnect> {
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
        let hello = Hello::Pull { run: self.client.run, from: peer, to: self.instance };
        message::send(&mut connection.writer, &hello)
            .and_then(|()| with_keepalive(connection.socket(), timeout))
            .map_err(disconnect)
    }

    fn open_accept_queue(&mut self) -> io::Result<()> {
        if self.accept_queue.is_none() {
            let accept_queue = self.client.accept_queue(self.instance)?;
            rustix::io::ioctl_fionbio(&accept_queue, true)?;
            self.accept_queue = Some(accept_queue);
        }
        Ok(())
    }

    fn accept(&mut self) -> io::Result<()> {
        while let Some(Ok(received)) = self.accept_queue.as_ref().map(datagram::receive) {
            // The host's router has closed, so no further peer can connect.
            let Ok(peer) = postcard::from_bytes(&received.bytes) else {
                return Err(ErrorKind::BrokenPipe.into());
            };
            let stream = received.descriptor.ok_or_else(datagram::too_many_files)?;
            debug!("accepted a connection from instance {peer}");
            let outgoing = self.outgoing.entry(peer).or_default();
            outgoing.stream = Some(stream.into());
            outgoing.write();
        }
        Ok(())
    }

    fn read(&mut self, peer: Instance, inbox: &mut ReceivedFrames) {
        let Some(link) = self.incoming.get_mut(&peer) else { return };
        let Some((stream, decoder)) = link else { return };
        let error = loop {
            let frame = match stream.read(decoder.space()) {
                Ok(0) => break ErrorKind::UnexpectedEof.into(),
                Ok(len) => decoder.advance(len),
                Err(error) => Err(error),
            };
            match frame {
                Ok(frame) => frame.into_iter().for_each(|frame| inbox.push(peer, Arc::new(frame))),
                Err(error) => break error,
            }
        };
        if !matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) {
            *link = None;
            inbox.end(peer, disconnect(error));
        }
    }

    fn wait(&self, peers: &[Instance], timeout: Duration) -> io::Result<Vec<Ready>> {
        let mut polls = Vec::with_capacity(2 * peers.len() + 1);
        let mut expects_connection = false;
        for &peer in peers {
            if let Some(Some((stream, _))) = self.incoming.get(&peer) {
                polls.push((Ready::Incoming(peer), stream.as_fd(), PollFlags::IN));
            }
            let outgoing = self.outgoing.get(&peer);
            if let Some(stream) = outgoing.and_then(Outgoing::awaited) {
                polls.push((Ready::Outgoing(peer), stream.as_fd(), PollFlags::OUT));
            }
            expects_connection |= outgoing.is_some_and(|outgoing| outgoing.stream.is_none());
        }
        if let Some(accept_queue) = self.accept_queue.as_ref().filter(|_| expects_connection) {
            polls.push((Ready::AcceptQueue, accept_queue.as_fd(), PollFlags::IN));
        }
        let mut polled: Vec<_> =
            polls.iter().map(|&(_, one, flags)| PollFd::from_borrowed_fd(one, flags)).collect();
        match poll(&mut polled, Timespec::try_from(timeout).ok().as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        let ready = polls.iter().zip(polled).filter(|(_, polled)| !polled.revents().is_empty());
        Ok(ready.map(|(&(ready, ..), _)| ready).collect())
    }
}

impl FrameIo for Tcp {
    fn send(&mut self, peer: Instance, frame: Arc<Frame>) {
        let outgoing = self.outgoing.entry(peer).or_default();
        outgoing.unsent.push_back(frame);
        if outgoing.unsent.len() == 1 {
            outgoing.write();
        }
    }

    fn num_unsent(&self, peer: Instance, traffic: Traffic) -> usize {
        let unsent = self.outgoing.get(&peer).into_iter().flat_map(|outgoing| &outgoing.unsent);
        unsent.filter(|frame| frame.traffic() == traffic).count()
    }

    fn progress(
        &mut self,
        peers: &[Instance],
        mut timeout: Duration,
        inbox: &mut ReceivedFrames,
    ) -> io::Result<()> {
        self.open_accept_queue()?;
        for &peer in peers {
            if !self.incoming.contains_key(&peer) {
                let stream =
                    self.connect(peer).map_err(|disconnect| inbox.end(peer, disconnect)).ok();
                self.incoming.insert(peer, stream.map(|stream| (stream, Decoder::default())));
                timeout = Duration::ZERO;
            }
        }
        for ready in self.wait(peers, timeout)? {
            match ready {
                Ready::AcceptQueue => self.accept()?,
                Ready::Incoming(peer) => self.read(peer, inbox),
                Ready::Outgoing(peer) => self.outgoing.entry(peer).or_default().write(),
            }
        }
        Ok(())
    }

    fn close(&mut self, close_frame: Arc<Frame>) {
        // This refuses the peers that connect from now on.
        let _ = self
            .open_accept_queue()
            .map(|()| self.accept_queue.as_ref().map(|one| net::shutdown(one, Shutdown::Read)));
        let _ = self.accept();
        let peers: Vec<_> = self.outgoing.keys().copied().collect();
        peers.iter().for_each(|&peer| self.send(peer, Arc::clone(&close_frame)));
        self.incoming.clear();
        self.outgoing.retain(|_, outgoing| outgoing.stream.is_some());
        let start = Instant::now();
        while self.outgoing.values().any(|outgoing| outgoing.awaited().is_some())
            && let Some(timeout) = CLOSE_TIMEOUT.checked_sub(start.elapsed())
            && self.wait(&peers, timeout).is_ok()
        {
            self.outgoing.values_mut().for_each(Outgoing::write);
        }
        // Forked workers have copies of the sockets, so closing ours would not end the connections.
        for stream in self.outgoing.drain().filter_map(|(_, outgoing)| outgoing.stream) {
            let _ = net::shutdown(stream, Shutdown::Write);
        }
    }
}

/// A copy of `socket` that never blocks, and fails if the other host is silent for `timeout`.
fn with_keepalive(socket: &TcpStream, timeout: Duration) -> io::Result<TcpStream> {
    let secs = timeout.saturating_sub(IDLE_TIME).as_secs().max(1);
    let interval_secs = secs.div_ceil(MAX_PROBES).min(MAX_PROBE_INTERVAL_SECS);
    socket.set_nonblocking(true)?;
    sockopt::set_tcp_keepidle(socket, IDLE_TIME)?;
    sockopt::set_tcp_keepintvl(socket, Duration::from_secs(interval_secs))?;
    sockopt::set_tcp_keepcnt(socket, secs.div_ceil(interval_secs).min(MAX_PROBES) as u32)?;
    sockopt::set_socket_keepalive(socket, true)?;
    socket.try_clone()
}

fn is_closed_by_peer(error: &io::Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), UnexpectedEof | ConnectionRefused | ConnectionReset | BrokenPipe)
}

fn disconnect(error: io::Error) -> Disconnect {
    match is_closed_by_peer(&error) {
        true => Disconnect::Left,
        false => Disconnect::Unreachable(error.to_string()),
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;
    use crate::transport::FrameKind;

    /// Sends two frames, and fails once after three bytes. Returns their bytes, and what arrives.
    fn sent_and_received(error: Errno) -> (Vec<u8>, Vec<u8>) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let stream = TcpStream::connect(listener.local_addr().unwrap()).ok();
        let frames = [b"one", b"two"].map(|bytes| Frame::of(FrameKind::Message, &[bytes]));
        let sent = frames.iter().flat_map(|frame| frame.bytes()).copied().collect();
        let mut outgoing = Outgoing { stream, unsent: frames.into(), bytes_sent: 0 };
        outgoing.write_by(|stream, bytes| net::send(stream, &bytes[..3], SendFlags::empty()));
        let mut fault = Some(error);
        outgoing.write_by(|stream, bytes| {
            fault.take().map_or_else(|| net::send(stream, bytes, SendFlags::NOSIGNAL), Err)
        });
        outgoing.write();
        drop(outgoing);
        let mut received = Vec::new();
        listener.accept().unwrap().0.read_to_end(&mut received).unwrap();
        (sent, received)
    }

    #[test]
    fn a_passing_error_loses_nothing_and_any_other_ends_the_stream() {
        for error in [Errno::NOBUFS, Errno::NOMEM] {
            let (sent, received) = sent_and_received(error);
            assert_eq!(received, sent);
        }
        let (sent, received) = sent_and_received(Errno::PERM);
        assert_eq!(received, sent[..3]);
    }
}
