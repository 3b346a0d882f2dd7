//! `podrun partition`: named sets of devices, and the pools that they come from.

pub mod view;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use clap::{Args, Subcommand};
use podrun_console::{self as console, Error};
use podrun_launcher::{DeviceAccess, Hosts};
use podrun_layout::limits::REPLICAS;
use podrun_partitions::{
    Location, Partition, PartitionChange, PartitionRequest, PartitionStore, Pool, check_name,
};

use crate::hosts::HostAccess;
use crate::limits::positive_duration;
use crate::stdout::print;
use crate::usage;

const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Args)]
#[command(after_help = "PODRUN_STORE names the store: DIR, HOST:DIR or HOST:\n\n\
    Example: podrun partition create mine --size 4")]
pub struct Options {
    /// How long a host may take to answer [default: 30]
    #[arg(long, value_name = "SECS", global = true, value_parser = positive_duration)]
    timeout: Option<Duration>,
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Take devices that no partition has
    #[command(after_help = "Example: podrun partition create mine --size 8 -H node0,node1")]
    Create {
        /// Its name
        #[arg(value_parser = check_name)]
        name: String,
        #[command(flatten)]
        shape: SizeOptions,
        /// Have poprun leave out the reset before each job
        #[arg(long)]
        reconfigurable: bool,
    },
    /// List all partitions
    #[command(after_help = "Example: podrun partition list --json")]
    List(FormatOptions),
    /// Show one's devices, and ask its hosts whether a job runs on it
    #[command(after_help = "Example: podrun partition show mine")]
    Show {
        /// Its name
        #[arg(value_parser = check_name)]
        name: String,
        #[command(flatten)]
        form: FormatOptions,
    },
    /// Give one more devices or fewer, from its own hosts or allocation unless others are named
    #[command(after_help = "Example: podrun partition resize mine --size 2")]
    Resize {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        shape: SizeOptions,
    },
    /// End your processes that dead jobs have left on one
    #[command(after_help = "Example: podrun partition reset mine")]
    Reset(Target),
    /// Give one's devices back
    #[command(after_help = "Example: podrun partition remove mine")]
    Remove(Target),
    /// Pools of hosts for partitions: create, list, remove
    #[command(after_help = "Example: podrun partition allocation create rack1 -H node[0-3]")]
    #[command(subcommand)]
    Allocation(PoolAction),
}

#[derive(Subcommand)]
enum PoolAction {
    /// Name a pool of hosts; one called `default` takes the place of the store's host
    #[command(after_help = "Example: podrun partition allocation create rack1 -H node[0-3]")]
    Create {
        /// Its name
        #[arg(value_parser = check_name)]
        name: String,
        #[command(flatten)]
        hosts: HostNames,
    },
    /// List all pools
    #[command(after_help = "Example: podrun partition allocation list")]
    List(FormatOptions),
    /// Remove one from which no partition comes
    #[command(after_help = "Example: podrun partition allocation remove rack1")]
    Remove(Target),
}

#[derive(Args)]
struct FormatOptions {
    /// Give it as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Args)]
pub struct Target {
    /// Its name
    #[arg(value_parser = check_name)]
    pub name: String,
    /// Even if it is another user's; but for a reset, also if it is in use or a host is gone
    #[arg(long)]
    pub force: bool,
}

#[derive(Args)]
struct SizeOptions {
    /// Its number of devices: GPUs, or on hosts without any, cores
    #[arg(long, value_name = "N", value_parser = size, allow_negative_numbers = true)]
    size: usize,
    /// The pool to take them from, on as few hosts as can be [default: default]
    #[arg(long, value_name = "NAME", value_parser = check_name, conflicts_with_all = ["hosts", "host_file"])]
    allocation: Option<String>,
    #[command(flatten)]
    hosts: HostNames,
}

#[derive(Args)]
struct HostNames {
    /// Hosts, such as a,b[0-3]; a partition has an even share on each
    #[arg(short = 'H', long = "host", value_name = "HOSTS")]
    hosts: Vec<String>,
    /// A file of hosts
    #[arg(long, value_name = "FILE", conflicts_with = "hosts")]
    host_file: Option<PathBuf>,
}

impl HostNames {
    fn read(self) -> Result<Option<Vec<String>>, Error> {
        let access =
            HostAccess { hosts: self.hosts, host_file: self.host_file, ..HostAccess::default() };
        Ok(access.listed()?.map(|hosts| hosts.into_iter().map(|host| host.name).collect()))
    }
}

impl SizeOptions {
    fn request(self, usual: Pool) -> Result<PartitionRequest, Error> {
        let pool = self.hosts.read()?.map(Pool::Hosts).or(self.allocation.map(Pool::Allocation));
        Ok(PartitionRequest::new(self.size, pool.unwrap_or(usual)))
    }
}

pub fn size(text: &str) -> Result<usize, String> {
    usage::within(1..=REPLICAS, text)
}

/// The default store, or the one on `host`.
pub fn store(host: Option<&str>) -> Result<PartitionStore, Error> {
    let location = host.map_or_else(Location::from_env, Location::on).map_err(Error::usage)?;
    Ok(PartitionStore { location, timeout: TIMEOUT, inspect: podrun_launcher::inspect::inspect })
}

/// Returns a job's access to the devices of `partition`, or to those that are in no partition.
pub fn device_access(store: &PartitionStore, partition: Option<&Partition>) -> DeviceAccess {
    let store = store.clone();
    let read = move || Ok(store.list()?.partitions.iter().map(Partition::reservation).collect());
    // Slurm keeps its own jobs apart, so partitions do not count there.
    let read_partitions = (!Hosts::is_in_allocation()).then(|| Arc::new(read) as Arc<_>);
    let partition = partition.map(Partition::reservation);
    DeviceAccess { partition, read_partitions, ..DeviceAccess::default() }
}

/// Prints the warning of a new or resized partition, and returns the partition.
pub fn report_change(PartitionChange { partition, warning }: PartitionChange) -> Partition {
    warning.iter().for_each(console::warn);
    partition
}

/// Removes a partition that was made for a job. Warns if it cannot.
pub fn remove_or_warn(store: &PartitionStore, partition: &Partition) -> bool {
    // Forcing it contacts no host. The job may have ended because one was lost.
    let removed = store.remove(partition, true).map_err(|failure| {
        let (name, why) = (&partition.name, failure.cause);
        console::warn(format!("partition {name} was not removed: {why}"));
    });
    removed.is_ok()
}

pub fn partition(options: Options) -> Result<(), Error> {
    let store = PartitionStore { timeout: options.timeout.unwrap_or(TIMEOUT), ..store(None)? };
    match options.action {
        Action::Create { name, shape, reconfigurable } => {
            let change = store.create(&name, &shape.request(Pool::default())?, reconfigurable)?;
            print(&view::devices(&report_change(change)))
        }
        Action::List(form) => print(&view::partitions(&store.list()?.partitions, form.json)),
        Action::Show { name, form } => show(&store, &name, form.json),
        Action::Resize { target, shape } => {
            let present = store.get(&target.name)?;
            let change = store.resize(&present, &shape.request(present.pool())?, target.force)?;
            print(&view::devices(&report_change(change)))
        }
        Action::Reset(target) => reset(&store, &target),
        Action::Remove(target) => store.remove(&store.get(&target.name)?, target.force),
        Action::Allocation(PoolAction::Create { name, hosts }) => {
            let hosts = hosts
                .read()?
                .ok_or_else(|| Error::usage("an allocation needs hosts; name them with -H"))?;
            store.create_allocation(&name, &hosts)
        }
        Action::Allocation(PoolAction::List(form)) => {
            print(&view::allocations(&store.list()?.allocations, form.json))
        }
        Action::Allocation(PoolAction::Remove(target)) => {
            store.remove_allocation(&target.name, target.force)
        }
    }
}

/// Shows a partition. What the store knows is shown even if a host does not answer.
pub fn show(store: &PartitionStore, name: &str, as_json: bool) -> Result<(), Error> {
    let partition = store.get(name)?;
    let holder = store.holder(&partition);
    print(&view::one(&partition, holder.as_ref().ok().map(Option::as_deref), as_json))?;
    holder.map(drop)
}

pub fn reset(store: &PartitionStore, target: &Target) -> Result<(), Error> {
    let ended = store.reset(&store.get(&target.name)?, target.force)?;
    print(&format!("processes that dead jobs had left, now ended: {ended}"))
}
