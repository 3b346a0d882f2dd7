//! A TCP listener that admits only clients that have the key.

use std::collections::VecDeque;
use std::net::{Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};
use std::{io, thread};

use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use serde::de::DeserializeOwned;

use crate::{Key, PortClaim, PortRange, SecureStream, message};

/// The time that a client has for the handshake and its first message.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// With more handshakes pending, the oldest is dropped once it has had [`MIN_HANDSHAKE_TIME`].
const MAX_HANDSHAKES: usize = 128;
const MIN_HANDSHAKE_TIME: Duration = Duration::from_millis(500);
const PAUSE: Duration = Duration::from_millis(5);

/// Listens on every address of this host, until it is dropped.
pub struct Listener {
    socket: Arc<TcpListener>,
    port: u16,
    claim: Option<PortClaim>,
}

impl Listener {
    /// Like [`open`](Self::open), on a free port in `range`, or on any.
    pub fn open_in<Hello: DeserializeOwned>(
        key: Key,
        range: Option<PortRange>,
        admit: impl Fn(Hello, SecureStream) + Send + Sync + 'static,
    ) -> io::Result<Self> {
        let claim = range.map(|_| PortClaim::new(range)).transpose()?;
        let mut listener = Self::open(key, claim.as_ref().map_or(0, |claim| claim.port), admit)?;
        listener.claim = claim;
        Ok(listener)
    }

    /// Listens on `port`, or on a free one for 0. Each client that proves the key and sends a first
    /// message is passed to `admit`, on a thread of its own.
    pub fn open<Hello: DeserializeOwned>(
        key: Key,
        port: u16,
        admit: impl Fn(Hello, SecureStream) + Send + Sync + 'static,
    ) -> io::Result<Self> {
        let socket = Arc::new(match listen((Ipv6Addr::UNSPECIFIED, port).into()) {
            Err(error) if error.kind() != io::ErrorKind::AddrInUse => {
                listen((Ipv4Addr::UNSPECIFIED, port).into())?
            }
            other => other?,
        });
        let port = socket.local_addr()?.port();
        let listener = Self { port, socket: Arc::clone(&socket), claim: None };
        let admit = Arc::new(admit);
        let check = move |stream, pending: Arc<Arc<TcpStream>>| {
            let deadline = Instant::now() + HANDSHAKE_TIMEOUT;
            let mut connection = SecureStream::server(stream, &key, deadline)?;
            connection.reader.set_deadline(Some(deadline));
            let hello = message::receive(&mut connection.reader)?;
            connection.reader.set_deadline(None);
            drop(pending);
            admit(hello, connection);
            Ok(())
        };
        thread::Builder::new()
            .name("podrun-listener".into())
            .spawn(move || serve(&socket, check))?;
        Ok(listener)
    }

    /// The port on which it listens.
    pub fn port(&self) -> u16 {
        self.port
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // The shutdown ends the thread's `accept`.
        let _ = net::shutdown(&self.socket, net::Shutdown::Both);
    }
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let family = if address.is_ipv6() { AddressFamily::INET6 } else { AddressFamily::INET };
    let socket = net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, false)?;
    }
    sockopt::set_socket_reuseaddr(&socket, true)?;
    net::bind(&socket, &address)?;
    net::listen(&socket, i32::MAX)?;
    Ok(socket.into())
}

/// The accept loop. `check` holds its second argument for as long as the handshake is pending.
fn serve(
    socket: &TcpListener,
    check: impl Fn(Arc<TcpStream>, Arc<Arc<TcpStream>>) -> io::Result<()> + Clone + Send + 'static,
) {
    let mut pending = VecDeque::new();
    loop {
        evict_slow_clients(&mut pending);
        match socket.accept() {
            Ok((stream, _)) => {
                let (stream, check) = (Arc::new(stream), check.clone());
                let token = Arc::new(Arc::clone(&stream));
                pending.push_back((Instant::now(), Arc::downgrade(&token)));
                let _ = thread::Builder::new().spawn(move || check(stream, token));
            }
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => return,
            // The process is out of descriptors, or the client has already gone.
            Err(_) => thread::sleep(PAUSE),
        }
    }
}

fn evict_slow_clients(pending: &mut VecDeque<(Instant, Weak<Arc<TcpStream>>)>) {
    loop {
        pending.retain(|(_, token)| token.strong_count() > 0);
        if pending.len() < MAX_HANDSHAKES {
            return;
        }
        if pending[0].0.elapsed() < MIN_HANDSHAKE_TIME {
            thread::sleep(PAUSE);
        } else if let Some(stream) = pending.pop_front().and_then(|(_, token)| token.upgrade()) {
            let _ = stream.shutdown(Shutdown::Both);
        }
    }
}
