//! Connects to a listener, and finds which of a host's addresses lead to it.

use std::net::{SocketAddr, TcpStream};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};
use std::{fmt, io, thread};

use crate::{Key, SecureStream};

/// Once one address has answered, the time that the others still have.
const GRACE_PERIOD: Duration = Duration::from_millis(250);
/// The limit on one attempt of [`retry`]. It is below the listener's handshake timeout.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(8);
const PAUSE: Duration = Duration::from_millis(500);

/// Why a connection to a [`Listener`](crate::Listener) failed.
#[derive(Debug)]
pub enum ConnectError {
    /// The connection could not be made.
    Unreachable(io::Error),
    /// Another program answered, or another job's or host's listener.
    WrongListener,
    /// The right listener answered, but it has another secret.
    WrongSecret,
}

impl From<io::Error> for ConnectError {
    fn from(error: io::Error) -> Self {
        Self::Unreachable(error)
    }
}

impl fmt::Display for ConnectError {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unreachable(error) => error.kind().fmt(out),
            Self::WrongListener => write!(out, "another host or program answers"),
            Self::WrongSecret => write!(out, "it has another secret"),
        }
    }
}

/// Lists each address's error: `10.0.0.2: timed out, 172.17.0.1: connection refused`.
pub fn describe_errors(addresses: &[SocketAddr], errors: &[ConnectError]) -> String {
    let each =
        addresses.iter().zip(errors).map(|(address, why)| format!("{}: {why}", address.ip()));
    each.collect::<Vec<_>>().join(", ")
}

/// Connects and does the handshake. The listener admits the client with its first message.
pub fn connect(
    address: SocketAddr,
    key: &Key,
    timeout: Duration,
) -> Result<SecureStream, ConnectError> {
    let start = Instant::now();
    let (stream, round_trip) = (TcpStream::connect_timeout(&address, timeout)?, start.elapsed());
    Ok(SecureStream { round_trip, ..SecureStream::client(stream, key, start + timeout)? })
}

/// Returns the connection that succeeds first, or else each address's error, in their order.
pub fn connect_to_any(
    addresses: &[SocketAddr],
    key: &Key,
    timeout: Duration,
) -> Result<SecureStream, Vec<ConnectError>> {
    if let [address] = addresses {
        return connect(*address, key, timeout).map_err(|error| vec![error]);
    }
    let mut errors: Vec<_> = addresses.iter().map(|_| timed_out()).collect();
    for (index, result) in connect_in_parallel(addresses, key, timeout) {
        match result {
            Ok(connection) => return Ok(connection),
            Err(error) => errors[index] = error,
        }
    }
    Err(errors)
}

/// Calls `attempt`, with its time limit, until it succeeds, its error is not transient, or
/// `timeout` is over. One long attempt would not do, since TCP's own retries back off.
pub fn retry<T, E>(
    timeout: Duration,
    attempt: impl Fn(Duration) -> Result<T, E>,
    is_transient: impl Fn(&E) -> bool,
) -> Result<T, E> {
    let start = Instant::now();
    loop {
        match attempt(timeout.saturating_sub(start.elapsed()).clamp(PAUSE, ATTEMPT_TIMEOUT)) {
            Err(error) if is_transient(&error) && start.elapsed() < timeout => thread::sleep(PAUSE),
            result => return result,
        }
    }
}

/// For each address, the time of a round trip if it leads to the listener.
pub fn connect_to_all(
    addresses: &[SocketAddr],
    key: &Key,
    timeout: Duration,
) -> Vec<Result<Duration, ConnectError>> {
    let mut results: Vec<_> = addresses.iter().map(|_| Err(timed_out())).collect();
    let (attempts, start) = (connect_in_parallel(addresses, key, timeout), Instant::now());
    let mut timeout = 2 * timeout;
    while let Ok((index, result)) = attempts.recv_timeout(timeout.saturating_sub(start.elapsed())) {
        if result.is_ok() {
            // On a slow or busy network, all answers are slow.
            timeout = timeout.min(2 * start.elapsed() + GRACE_PERIOD);
        }
        results[index] = result.map(|connection| connection.round_trip);
    }
    results
}

fn connect_in_parallel(
    addresses: &[SocketAddr],
    &key: &Key,
    timeout: Duration,
) -> Receiver<(usize, Result<SecureStream, ConnectError>)> {
    let (sender, attempts) = mpsc::channel();
    for (index, &address) in addresses.iter().enumerate() {
        let own = sender.clone();
        let try_one = move || drop(own.send((index, connect(address, &key, timeout))));
        if let Err(error) = thread::Builder::new().spawn(try_one) {
            let _ = sender.send((index, Err(error.into())));
        }
    }
    attempts
}

fn timed_out() -> ConnectError {
    ConnectError::Unreachable(io::ErrorKind::TimedOut.into())
}
