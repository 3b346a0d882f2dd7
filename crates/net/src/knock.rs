//! Connects to a door, and finds which of a host's addresses lead to it.

use std::net::{SocketAddr, TcpStream};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};
use std::{fmt, io, thread};

use crate::{Key, Secure};

/// Once one address has answered, the time that the others still have.
const STRAGGLERS: Duration = Duration::from_millis(250);
/// One try of [`keep_trying`]. It is below the time that a door gives a handshake.
const TRY_TIME: Duration = Duration::from_secs(8);
const PAUSE: Duration = Duration::from_millis(500);

/// Why an address did not let us in.
#[derive(Debug)]
pub enum Refusal {
    /// No connection came about.
    Unreachable(io::Error),
    /// It is not the door that we look for.
    Stranger,
    /// It is, and its secret is not ours.
    WrongSecret,
}

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        Self::Unreachable(error)
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unreachable(error) => error.kind().fmt(out),
            Self::Stranger => write!(out, "another host or program answers"),
            Self::WrongSecret => write!(out, "it has another secret"),
        }
    }
}

/// What each address did: `10.0.0.2: timed out, 172.17.0.1: connection refused`.
pub fn describe(addresses: &[SocketAddr], refusals: &[Refusal]) -> String {
    let each =
        addresses.iter().zip(refusals).map(|(address, why)| format!("{}: {why}", address.ip()));
    each.collect::<Vec<_>>().join(", ")
}

/// Connects and shakes hands. The door admits us when we send a first message.
pub fn knock(address: SocketAddr, key: &Key, patience: Duration) -> Result<Secure, Refusal> {
    let deadline = Instant::now() + patience;
    Secure::call(TcpStream::connect_timeout(&address, patience)?, key, deadline)
}

/// The connection that is made first. Otherwise each address's refusal, in their order.
pub fn knock_on_any(
    addresses: &[SocketAddr],
    key: &Key,
    patience: Duration,
) -> Result<Secure, Vec<Refusal>> {
    if let [address] = addresses {
        return knock(*address, key, patience).map_err(|refusal| vec![refusal]);
    }
    let mut refusals: Vec<_> = addresses.iter().map(|_| timed_out()).collect();
    for (index, answer) in at_once(addresses, key, patience) {
        match answer {
            Ok(secure) => return Ok(secure),
            Err(refusal) => refusals[index] = refusal,
        }
    }
    Err(refusals)
}

/// Calls `connect`, with the time that it may take, until it succeeds, its error is not one that
/// `may_pass`, or `timeout` is over. One long try would not do, since TCP's retries grow rare.
pub fn keep_trying<T, E>(
    timeout: Duration,
    connect: impl Fn(Duration) -> Result<T, E>,
    may_pass: impl Fn(&E) -> bool,
) -> Result<T, E> {
    let start = Instant::now();
    loop {
        match connect(timeout.saturating_sub(start.elapsed()).clamp(PAUSE, TRY_TIME)) {
            Err(error) if may_pass(&error) && start.elapsed() < timeout => thread::sleep(PAUSE),
            result => return result,
        }
    }
}

/// For each address, whether it leads to the door.
pub fn knock_on_all(
    addresses: &[SocketAddr],
    key: &Key,
    patience: Duration,
) -> Vec<Result<(), Refusal>> {
    let mut results: Vec<_> = addresses.iter().map(|_| Err(timed_out())).collect();
    let (answers, start) = (at_once(addresses, key, patience), Instant::now());
    let mut patience = 2 * patience;
    while let Ok((index, answer)) = answers.recv_timeout(patience.saturating_sub(start.elapsed())) {
        if answer.is_ok() {
            // On a slow or busy network, all answers are slow.
            patience = patience.min(2 * start.elapsed() + STRAGGLERS);
        }
        results[index] = answer.map(drop);
    }
    results
}

fn at_once(
    addresses: &[SocketAddr],
    &key: &Key,
    patience: Duration,
) -> Receiver<(usize, Result<Secure, Refusal>)> {
    let (sender, answers) = mpsc::channel();
    for (index, &address) in addresses.iter().enumerate() {
        let own = sender.clone();
        let try_one = move || drop(own.send((index, knock(address, &key, patience))));
        if let Err(error) = thread::Builder::new().spawn(try_one) {
            let _ = sender.send((index, Err(error.into())));
        }
    }
    answers
}

fn timed_out() -> Refusal {
    Refusal::Unreachable(io::ErrorKind::TimedOut.into())
}
