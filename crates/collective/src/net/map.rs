//! Where a job's instances are, and what carries bytes between them.

use std::net::SocketAddr;
use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

use podrun_layout::Instance;
use podrun_net::Key;
use serde::{Deserialize, Serialize};

/// All that an instance needs in order to reach the others.
#[derive(Clone, Serialize, Deserialize)]
pub struct Network {
    /// In the order of their instances. With only one, its instances use the carrier too, and do
    /// not share memory.
    pub hosts: Vec<Host>,
    /// What moves the bytes.
    pub carrier: Carrier,
    /// How long a host may be silent.
    pub timeout: Duration,
}

/// One host of a [`Network`].
#[derive(Clone, Serialize, Deserialize)]
pub struct Host {
    /// For messages.
    pub name: String,
    /// The instances there.
    pub instances: Range<usize>,
    /// The number that its door's key is made with.
    pub door: usize,
    /// Where that door may be.
    pub addresses: Vec<SocketAddr>,
}

/// A transport between hosts.
#[derive(Clone, Serialize, Deserialize)]
pub enum Carrier {
    /// With the job's key.
    Tcp(Key),
    /// With the library that belongs to the job's `mpirun`, if that is known.
    Mpi(Option<PathBuf>),
}

impl Network {
    /// It rides out an outage of 30 s. TCP doubles its pause after each lost packet, so a
    /// connection may stay silent for twice as long as the network was down.
    pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(65);

    /// How long two hosts may not reach each other. That is a little longer than a launcher takes
    /// to notice a silent host, which is the better cause.
    pub fn link_timeout(&self) -> Duration {
        self.timeout + Duration::from_secs(5)
    }

    pub(crate) fn host_of(&self, instance: Instance) -> &Host {
        &self.hosts[self.hosts.partition_point(|host| host.instances.end <= instance.0)]
    }

    /// The instances with which `instance` shares memory.
    pub(crate) fn neighbours(&self, instance: Instance) -> Range<usize> {
        match self.hosts.len() {
            1 => instance.0..instance.0 + 1,
            _ => self.host_of(instance).instances.clone(),
        }
    }
}
