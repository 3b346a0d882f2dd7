//! Where a job's instances are, and which transport connects them.

use std::net::SocketAddr;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Duration;

use podrun_layout::Instance;
use podrun_net::Key;
use serde::{Deserialize, Serialize};

/// The file name of Open MPI's library.
pub const MPI_LIBRARY: &str = "libmpi.so.40";

/// All that an instance needs in order to reach the others.
#[derive(Clone, Serialize, Deserialize)]
pub struct Network {
    /// The hosts, in the order of their instances. If there is only one, its instances use the
    /// transport too, and do not share memory.
    pub hosts: Vec<NetworkHost>,
    /// What moves the bytes.
    pub transport: TransportConfig,
    /// How long a host may be silent.
    pub timeout: Duration,
    /// The shortest round trip between two hosts, or zero if that is not known.
    pub round_trip: Duration,
}

/// One host of a [`Network`].
#[derive(Clone, Serialize, Deserialize)]
pub struct NetworkHost {
    /// The host's name, for messages.
    pub name: String,
    /// The instances on the host.
    pub instances: Range<usize>,
    /// The number from which the key of the host's router is derived.
    pub id: usize,
    /// The addresses at which that router may be reachable.
    pub addresses: Vec<SocketAddr>,
}

/// What moves tensors between instances, as `--transport` names it.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the names say it")]
pub enum Transport {
    Shm,
    Tcp,
    Mpi,
}

impl Transport {
    /// Each transport with its name.
    pub const ALL: [(&str, Self); 3] = [("shm", Self::Shm), ("tcp", Self::Tcp), ("mpi", Self::Mpi)];

    /// Returns what instances need in order to use it. Shared memory needs no network.
    pub fn config(self, key: Key, is_encrypted: bool) -> Option<TransportConfig> {
        match self {
            Self::Shm => None,
            Self::Tcp => Some(TransportConfig::Tcp { key, is_encrypted }),
            Self::Mpi => Some(TransportConfig::Mpi(None)),
        }
    }
}

/// A [`Transport`] between hosts, with what it needs.
#[derive(Clone, Serialize, Deserialize)]
pub enum TransportConfig {
    /// TCP.
    Tcp {
        /// The job's key.
        key: Key,
        /// Without encryption, only the start of a connection proves that key.
        is_encrypted: bool,
    },
    /// Open MPI, with the library that belongs to the job's `mpirun`, if that is known.
    Mpi(Option<PathBuf>),
}

impl Network {
    /// The default survives an outage of 30 s. TCP doubles its pause after each lost packet, so a
    /// connection may stay silent for twice as long as the network was down.
    pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(65);

    /// How long two hosts may fail to reach each other. This is a little longer than the launcher
    /// takes to notice a silent host, so that the launcher's better diagnosis comes first.
    pub fn link_timeout(&self) -> Duration {
        self.timeout + Duration::from_secs(5)
    }

    /// Whether the hosts are as close as those of one cluster, if that is known.
    pub fn is_near(&self) -> Option<bool> {
        (!self.round_trip.is_zero()).then(|| self.round_trip < Duration::from_micros(300))
    }

    /// The host on which `instance` runs.
    #[inline]
    pub fn host_of(&self, instance: Instance) -> &NetworkHost {
        &self.hosts[self.hosts.partition_point(|host| host.instances.end <= instance.0)]
    }

    /// The instances with which `instance` shares memory.
    #[inline]
    pub fn local_instances(&self, instance: Instance) -> Range<usize> {
        match self.hosts.len() {
            1 => instance.0..instance.0 + 1,
            _ => self.host_of(instance).instances.clone(),
        }
    }
}

/// The library that was installed with `program`, which is `mpirun` or one of its daemons.
pub fn mpi_library_beside(program: &Path) -> Option<PathBuf> {
    let program = program.canonicalize().ok()?;
    let prefix = program.parent()?.parent()?;
    let files = ["lib", "lib64"].map(|folder| prefix.join(folder).join(MPI_LIBRARY));
    files.into_iter().find(|file| file.exists())
}
