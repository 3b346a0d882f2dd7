//! A job on Kubernetes: what the user has asked for, and how the launcher reaches its pods.
//!
//! The launcher runs in a pod of its own there. `podrun-kubernetes` has all else.

use std::ffi::OsString;
use std::net::ToSocketAddrs;
use std::time::Duration;
use std::{env, fs, io, thread};

use podrun_console::Error;
use podrun_layout::hosts::{ListedHost, Slots};
use podrun_net::{Key, SecureStream, message};
use podrun_process::user_socket;
use serde::{Deserialize, Serialize};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// The user's options.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct PodOptions {
    /// The name of the hosts' Job, and of its Service and its Secret.
    pub name: String,
    pub image: Option<String>,
    pub num_hosts: usize,
    /// The instances on each host, unless `-n` says otherwise.
    pub slots: Option<usize>,
    pub gpus: Option<usize>,
    pub millicores: Option<u64>,
    pub memory_bytes: Option<u64>,
    pub template: Option<OsString>,
    pub context: Option<String>,
    pub namespace: Option<String>,
    /// Whether the working directory comes along.
    pub syncs: bool,
}

impl PodOptions {
    pub fn hosts(&self) -> Vec<ListedHost> {
        let slots = Slots { wanted: self.slots, ..Slots::default() };
        (0..self.num_hosts)
            .map(|at| ListedHost { name: host_name(&self.name, at), slots })
            .collect()
    }
}

/// Returns the name that an Indexed Job gives the host with this index.
pub fn host_name(job: &str, index: usize) -> String {
    format!("{job}-{index}")
}

pub fn host_index(name: &str) -> io::Result<usize> {
    name.rsplit('-').next().unwrap_or_default().parse().map_err(io::Error::other)
}

/// What each of podrun's processes in a pod is told. It holds no secret.
#[derive(Clone, Serialize, Deserialize)]
pub struct PodSettings {
    pub name: String,
    /// The port at which each host's pod listens.
    pub port: u16,
    /// The hosts that the job had at its start.
    pub num_hosts: usize,
    /// How long a pod may take to start.
    pub start_timeout: Duration,
}

/// The first message to a host's pod.
#[derive(Serialize, Deserialize)]
pub enum HostRequest {
    /// The rest of the stream goes to a new watchdog.
    Watchdog,
    /// The rest is from the first process of the launcher's pod.
    Control,
}

impl PodSettings {
    /// The variable that holds them, as JSON.
    pub const VARIABLE: &str = "PODRUN_POD";
    /// Where the Secret is mounted. It has one file, `key`.
    pub const SECRET_FOLDER: &str = "/podrun/secret";
    /// The socket in the launcher's pod that says what has become of a host's pod.
    pub const QUESTIONS: &str = "podrun-pod-questions";

    pub fn of_this_pod() -> io::Result<Self> {
        Ok(serde_json::from_str(&env::var(Self::VARIABLE).map_err(io::Error::other)?)?)
    }

    pub fn key(&self) -> io::Result<Key> {
        let secret = fs::read(format!("{}/key", Self::SECRET_FOLDER))?;
        Ok(Key::derive(self.name.as_bytes(), &secret))
    }

    /// Tries once. A pod's address may have been another pod's, so each index has its own key.
    pub fn connect(&self, host: &str, request: &HostRequest) -> io::Result<SecureStream> {
        let key = self.key()?.for_host(host_index(host)?);
        let addresses: Vec<_> =
            (format!("{host}.{}", self.name), self.port).to_socket_addrs()?.collect();
        let mut stream = podrun_net::connect_to_any(&addresses, &key, CONNECT_TIMEOUT)
            .map_err(|errors| io::Error::other(podrun_net::describe_errors(&addresses, &errors)))?;
        message::send(&mut stream.writer, request).map(|()| stream)
    }
}

/// The growing pause between tries to [connect](PodSettings::connect).
pub struct Backoff(Duration);

impl Default for Backoff {
    fn default() -> Self {
        Self(FIRST_PAUSE)
    }
}

impl Backoff {
    pub fn sleep(&mut self) {
        thread::sleep(self.0);
        self.0 = LONGEST_PAUSE.min(self.0 * 3 / 2);
    }
}

/// Asks what Kubernetes says of a host that is lost, or has never answered. Only the user's
/// `kubectl` can tell, so there is no answer while their machine is away.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PodQuestion {
    pub index: usize,
    pub was_connected: bool,
}

impl PodQuestion {
    pub fn ask(&self) -> Option<Error> {
        let stream = user_socket::connect(PodSettings::QUESTIONS).ok()?;
        message::send(&stream, self).and_then(|()| message::receive(&stream)).ok()?
    }
}
