//! Which hosts a job runs on, what starts it there, and what moves its bytes.

use std::ffi::OsString;

use podrun_layout::Instance;
use podrun_layout::hosts::{ListedHost, Slots};
use podrun_net::Subnets;
use serde::{Deserialize, Serialize};

use crate::allocation::Allocation;
use crate::{Outcome, refusal};

/// What starts processes on hosts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names say it")]
pub enum Engine {
    Local,
    Ssh,
    Mpi,
    Slurm,
}

/// What moves bytes between instances.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names say it")]
pub enum Transport {
    Shm,
    Tcp,
    Mpi,
}

/// What the user has said to Open MPI.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct MpiOptions {
    /// Arguments of `mpirun` for the whole job.
    pub global: Vec<OsString>,
    /// Those for each rank.
    pub local: Vec<OsString>,
    /// Those for one.
    pub own: Vec<(Instance, Vec<OsString>)>,
    /// Whether `mpirun` may refuse to run as root.
    pub minds_root: bool,
    /// Whether instances get `OMPI_COMM_WORLD_RANK` and its like under the other engines too.
    pub is_imitated: bool,
}

impl MpiOptions {
    /// All of them, for any rank.
    pub fn arguments(&self) -> impl Iterator<Item = &OsString> {
        self.global.iter().chain(&self.local).chain(self.own.iter().flat_map(|(_, words)| words))
    }
}

/// What the user has said of the hosts.
#[derive(Default)]
pub struct HostChoice {
    /// From `-H` or a host file.
    pub listed: Option<Vec<ListedHost>>,
    /// `None` leaves it to podrun.
    pub engine: Option<Engine>,
    /// So does this.
    pub transport: Option<Transport>,
    /// The fewest with which a restart goes on.
    pub least: Option<usize>,
    /// The hosts' addresses must be in each of these.
    pub subnets: Vec<Subnets>,
    /// For `--engine mpi`.
    pub mpi: MpiOptions,
}

/// The hosts of a job.
#[derive(Clone)]
pub struct Hosts {
    pub(crate) list: Vec<ListedHost>,
    pub(crate) allocation: Option<Allocation>,
    /// Otherwise `ssh` starts the agents, but for the one on this host.
    pub(crate) is_by_srun: bool,
    pub(crate) are_ranks: bool,
    pub(crate) transport: Option<Transport>,
    pub(crate) least: usize,
    pub(crate) subnets: Vec<Subnets>,
    pub(crate) mpi: MpiOptions,
}

/// Whether the first `mpirun` in the `PATH` of `program` is Open MPI's.
pub fn has_open_mpi(program: Option<&crate::Program>) -> bool {
    crate::agent::mpi::find(program).is_ok()
}

/// Whether `name` is this host's.
pub fn is_here(name: &str) -> bool {
    let own = podrun_net::host_name();
    let short = own.split('.').next().unwrap_or_default();
    [&*own, short, "localhost", "127.0.0.1", "::1"]
        .iter()
        .any(|ours| ours.eq_ignore_ascii_case(name))
}

impl Hosts {
    /// This one alone.
    pub fn local() -> Self {
        let list = vec![ListedHost { name: podrun_net::host_name(), slots: Slots::default() }];
        Self {
            list,
            allocation: None,
            is_by_srun: false,
            are_ranks: false,
            transport: None,
            least: 1,
            subnets: Vec::new(),
            mpi: MpiOptions::default(),
        }
    }

    /// Fills in what the user has left open. In a Slurm allocation, that comes from it.
    pub fn choose(choice: HostChoice) -> Result<Self, Outcome> {
        Self::try_choose(choice).map_err(refusal)
    }

    fn try_choose(
        HostChoice { listed, engine, transport, least, subnets, mpi }: HostChoice,
    ) -> Result<Self, String> {
        let engine = engine.or((transport == Some(Transport::Mpi)).then_some(Engine::Mpi));
        if transport == Some(Transport::Mpi) && engine != Some(Engine::Mpi) {
            return Err(
                "--transport mpi needs ranks; give `--engine mpi`, or `--transport tcp`".into()
            );
        }
        let allocation = if engine == Some(Engine::Local) { None } else { Allocation::find()? };
        let keeps_to_step =
            listed.is_none() && !matches!(engine, Some(Engine::Slurm | Engine::Ssh));
        let nodes =
            allocation.as_ref().filter(|allocation| !(allocation.is_lone_task && keeps_to_step));
        let list = match (listed, nodes, engine) {
            (_, None, Some(Engine::Slurm)) => {
                return Err(
                    "--engine slurm needs an allocation; run podrun inside sbatch or salloc".into(),
                );
            }
            (None, None, Some(Engine::Ssh)) => {
                return Err("--engine ssh needs hosts; name them with -H".into());
            }
            (None, None, _) => Self::local().list,
            (None, Some(allocation), _) => allocation.nodes.clone(),
            (Some(listed), _, _) => listed,
        };
        let is_by_srun = nodes.is_some() && engine != Some(Engine::Ssh);
        nodes
            .iter()
            .filter(|_| is_by_srun)
            .try_for_each(|allocation| allocation.check_has(&list))?;
        if let Some(other) =
            list.iter().find(|host| engine == Some(Engine::Local) && !is_here(&host.name))
        {
            return Err(format!(
                "--engine local cannot start anything on {}; leave it out",
                other.name
            ));
        }
        if transport == Some(Transport::Shm) && list.len() > 1 {
            return Err("--transport shm cannot join several hosts; leave it out".into());
        }
        let least = least.unwrap_or(1);
        if !(1..=list.len()).contains(&least) {
            return Err(format!(
                "--min-hosts is {least}; give a number from 1 to {}, the number of hosts",
                list.len()
            ));
        }
        Ok(Self {
            list,
            allocation,
            is_by_srun,
            are_ranks: engine == Some(Engine::Mpi),
            transport,
            least,
            subnets,
            mpi,
        })
    }

    /// Whether this process is one of several that `srun` has started, and leaves the job to the
    /// first of them.
    pub fn is_left_to_another(&self) -> bool {
        self.allocation.as_ref().is_some_and(|allocation| !allocation.is_first_task)
    }

    /// Whether this process runs in an allocation of Slurm's.
    pub fn is_in_slurm() -> bool {
        !matches!(Allocation::find(), Ok(None))
    }

    /// In their order.
    pub fn listed(&self) -> &[ListedHost] {
        &self.list
    }

    /// Gives each host as many instances, whatever its slots.
    pub fn level_slots(&mut self) {
        self.list.iter_mut().for_each(|host| host.slots.wanted = None);
    }

    /// The names of those that are not this one.
    pub fn others(&self) -> impl Iterator<Item = &str> {
        self.list.iter().map(|host| &*host.name).filter(|name| !is_here(name))
    }

    /// What carries bytes where shared memory does not, if `count` hosts have instances.
    pub(crate) fn carrier(&self, count: usize) -> Option<Transport> {
        let usual = if self.are_ranks { Transport::Mpi } else { Transport::Tcp };
        self.transport.or((count > 1).then_some(usual)).filter(|&chosen| chosen != Transport::Shm)
    }
}
