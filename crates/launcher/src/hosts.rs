//! Which hosts a job runs on, which engine starts it there, and which transport moves its tensors.

use podrun_console::Error;
use podrun_layout::hosts::ListedHost;
use podrun_net::{Key, PortRange, Subnets, is_this_host};
use podrun_protocol::MpiOptions;
use podrun_protocol::pods::PodOptions;
use podrun_rendezvous::{Transport, TransportConfig};
use serde::{Deserialize, Serialize};

use crate::engine::interface::{Allocation, Engine, KnownHosts};
use crate::engine::local::Local;
use crate::engine::{ENGINES, NewEngine};

/// `--engine mpi` names no engine. It makes the instances MPI ranks, under the default engine.
pub const MPI_ENGINE: &str = "mpi";

/// Returns the values of `--engine`.
pub fn engine_names() -> impl Iterator<Item = &'static str> {
    ENGINES.iter().map(|new| new().name()).chain([MPI_ENGINE])
}

fn allocation() -> Result<Option<Allocation>, String> {
    ENGINES.iter().find_map(|new| new().allocation().transpose()).transpose()
}

/// What the user has said of the hosts. `None` leaves a choice to podrun.
#[derive(Default)]
pub struct HostChoice {
    /// The hosts of `-H`, a host file or a partition.
    pub listed: Option<Vec<ListedHost>>,
    /// One of [`engine_names`].
    pub engine: Option<&'static str>,
    /// All else.
    pub settings: HostSettings,
}

/// What the user has said of the hosts that holds for any list of them.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct HostSettings {
    /// The transport between hosts.
    pub transport: Option<Transport>,
    /// The fewest hosts with which the job starts, or goes on.
    pub min_hosts: Option<usize>,
    /// The hosts' addresses must be in each of these.
    pub subnets: Vec<Subnets>,
    /// The ports on which the job may listen.
    pub ports: Option<PortRange>,
    /// Whether tensors travel over TCP without encryption.
    pub is_unencrypted: bool,
    /// The options for Open MPI.
    pub mpi: MpiOptions,
    /// The options for Kubernetes, if the hosts are pods.
    pub pods: Option<PodOptions>,
}

/// The hosts of a job.
#[derive(Clone, Serialize, Deserialize)]
pub struct Hosts {
    pub(crate) list: Vec<ListedHost>,
    #[serde(skip)]
    pub(crate) allocation: Option<Allocation>,
    /// The user's `--engine`.
    #[serde(skip)]
    named_engine: Option<&'static str>,
    #[serde(with = "crate::engine::by_name")]
    pub(crate) new_engine: NewEngine,
    /// Whether the instances are MPI ranks.
    pub(crate) uses_mpi: bool,
    pub(crate) settings: HostSettings,
}

impl Hosts {
    /// Returns this host alone, even in an allocation.
    pub fn local() -> Result<Self, Error> {
        Self::choose(HostChoice { engine: Some(Local::default().name()), ..HostChoice::default() })
    }

    /// Fills in what the user has left open. In an allocation, the hosts come from that.
    pub fn choose(choice: HostChoice) -> Result<Self, Error> {
        let HostChoice { listed, engine, settings } = choice;
        let HostSettings { transport, min_hosts, .. } = settings;
        let needs_mpi = transport == Some(Transport::Mpi);
        let uses_mpi = engine.map_or(needs_mpi, |name| name == MPI_ENGINE);
        if needs_mpi && !uses_mpi {
            let why = "--transport mpi needs ranks; give `--engine mpi`, or `--transport tcp`";
            return Err(Error::usage(why));
        }
        let are_pods = settings.pods.is_some();
        let is_apart = are_pods || engine == Some(Local::default().name());
        let allocation = if is_apart { None } else { allocation().map_err(Error::usage)? };
        let known =
            KnownHosts { listed: listed.as_deref(), allocation: allocation.as_ref(), are_pods };
        let named = ENGINES.iter().find(|new| Some(new().name()) == engine);
        let suited = || ENGINES.iter().rfind(|new| new().is_default(&known));
        let new_engine = *named.or_else(suited).expect("the local engine suits any job");
        let list = new_engine().choose_hosts(&known).map_err(Error::usage)?;
        if transport == Some(Transport::Shm) && list.len() > 1 {
            return Err(Error::usage("--transport shm cannot join several hosts; leave it out"));
        }
        let count = list.len();
        if let Some(min_hosts) = min_hosts.filter(|least| !(1..=count).contains(least)) {
            return Err(Error::usage(format!(
                "--min-hosts is {min_hosts}; give a number from 1 to {count}, the number of hosts"
            )));
        }
        Ok(Self { list, allocation, named_engine: engine, new_engine, uses_mpi, settings })
    }

    /// Returns what the same options mean with other hosts.
    pub(crate) fn with_list(self, list: Vec<ListedHost>) -> Result<Self, Error> {
        let Self { named_engine: engine, settings, .. } = self;
        Self::choose(HostChoice { listed: Some(list), engine, settings })
    }

    /// Returns whether a scheduler has started several of us, and another runs the job.
    pub fn is_left_to_another_task(&self) -> bool {
        self.allocation.as_ref().is_some_and(|allocation| !allocation.is_first_task)
    }

    /// Returns whether this process runs in a scheduler's allocation.
    pub fn is_in_allocation() -> bool {
        !matches!(allocation(), Ok(None))
    }

    /// Returns what the user has said of them.
    pub fn settings(&self) -> &HostSettings {
        &self.settings
    }

    /// Returns the hosts, in order.
    pub fn listed(&self) -> &[ListedHost] {
        &self.list
    }

    /// Gives every host the same number of instances, whatever its slots.
    pub fn ignore_slots(&mut self) {
        self.list.iter_mut().for_each(|host| host.slots.wanted = None);
    }

    /// Returns the names of the hosts other than this one.
    pub fn others(&self) -> impl Iterator<Item = &str> {
        self.list.iter().map(|host| &*host.name).filter(|name| !is_this_host(name))
    }

    /// Returns the transport where shared memory does not serve, if `count` hosts have instances.
    pub(crate) fn transport(&self, count: usize, key: Key) -> Option<TransportConfig> {
        let usual = if self.uses_mpi { Transport::Mpi } else { Transport::Tcp };
        let HostSettings { transport, is_unencrypted, .. } = self.settings;
        transport.or((count > 1).then_some(usual))?.config(key, !is_unencrypted)
    }
}
