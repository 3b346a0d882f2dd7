//! How an instance finds its host's group and gets the shared memory: through a Unix socket, since
//! an instance need not be the agent's child, and may have lost its inherited descriptors.
//!
//! A request is one datagram, which carries a socket for the reply. So the server holds no
//! connections, and nobody can tie it up by staying silent. It answers only its own user, as the
//! kernel vouches, and only with the job's key, which travels in the environment.

mod client;
mod members;
mod server;
mod wire;

use std::str::FromStr;
use std::{fmt, io};

use podrun_net::{random_bytes, random_id};
use rustix::net::SocketAddrUnix;
use serde::{Deserialize, Serialize};

pub(crate) use self::client::Client;
pub use self::server::Rendezvous;
pub use self::wire::Report;

/// Where a job's instances meet on one host. Its text form holds the job's key: keep it private.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Address {
    job_id: u64,
    key: u128,
}

impl Address {
    fn random() -> io::Result<Self> {
        Ok(Self { job_id: random_id()?, key: u128::from_ne_bytes(random_bytes()?) })
    }

    /// In the abstract namespace, so that no file is left behind.
    fn socket(&self) -> io::Result<SocketAddrUnix> {
        Ok(SocketAddrUnix::new_abstract_name(format!("podrun-{:016x}", self.job_id).as_bytes())?)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:016x}:{:032x}", self.job_id, self.key)
    }
}

impl FromStr for Address {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (job_id, key) = text.split_once(':').unwrap_or((text, ""));
        Ok(Self { job_id: u64::from_str_radix(job_id, 16)?, key: u128::from_str_radix(key, 16)? })
    }
}
