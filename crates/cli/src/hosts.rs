//! The options that name hosts, and set them up.

use std::path::{Path, PathBuf};

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use podrun_console::{self as console, Error};
use podrun_launcher::{HostChoice, HostSettings, Hosts, engine_names};
use podrun_layout::hosts::{self, ListedHost};
use podrun_layout::variables;
use podrun_net::PortRange;
use podrun_protocol::pods::PodOptions;
use podrun_rendezvous::Transport;
use podrun_ssh::FileTree;

use crate::text_file;

/// The options that name hosts.
pub const HOST_OPTIONS: [&str; 2] = ["host", "host-file"];
const MAX_FILE_MIB: u64 = 16;

/// Returns a parser for the values that have these names, in any case.
fn one_of<T: Copy + Send + Sync + 'static>(
    all: Vec<(&'static str, T)>,
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(all.iter().map(|(name, _)| name)).map(move |typed| {
        let found = all.iter().find(|(name, _)| name.eq_ignore_ascii_case(&typed));
        found.expect("clap has checked it").1
    })
}

/// Which hosts, and how to get there.
#[derive(Args, Default)]
#[command(next_help_heading = "Hosts")]
pub struct HostAccess {
    /// Hosts, such as a,b[0-3]; a:4 gives one 4 slots [default: this one, or Slurm's allocation]
    #[arg(short = 'H', long = "host", alias = "hosts", value_name = "HOSTS")]
    pub hosts: Vec<String>,
    /// A file of hosts, in the form of Open MPI, MPICH or DeepSpeed
    #[arg(long, value_name = "FILE", conflicts_with = "hosts")]
    pub host_file: Option<PathBuf>,
    /// What starts the job [default: kubernetes with --image, slurm in an allocation, or else ssh for other hosts]
    #[arg(long, ignore_case = true, value_parser = one_of(engine_names().zip(engine_names()).collect()))]
    pub engine: Option<&'static str>,
    /// Listen only on these TCP ports, such as 20000-20100, for a firewall [default: PODRUN_PORTS, or any]
    #[arg(long, value_name = "FIRST-LAST")]
    pub ports: Option<PortRange>,
    /// First install your public key, with ssh-copy-id, on hosts that ask for a password
    #[arg(long)]
    pub copy_key: bool,
    /// First copy the working directory to the hosts, without what .gitignore names
    #[arg(long)]
    pub sync: bool,
    /// First copy the active virtual environment to the hosts
    #[arg(long)]
    pub sync_venv: bool,
}

#[derive(Args)]
#[command(next_help_heading = "Hosts")]
pub struct HostOptions {
    #[command(flatten)]
    pub access: HostAccess,
    /// What moves tensors between hosts; on one host, between instances [default: mpi under that engine, or else tcp]
    #[arg(long, ignore_case = true, value_parser = one_of(Transport::ALL.into()))]
    transport: Option<Transport>,
    /// Send tensors between hosts in the clear and unchecked, which is faster; only for a network that you trust
    #[arg(long)]
    no_encryption: bool,
}

impl HostOptions {
    /// See [`HostAccess::open`].
    pub fn open(
        &self,
        listed: Option<Vec<ListedHost>>,
        rest: HostSettings,
        is_dry_run: bool,
    ) -> Result<Hosts, Error> {
        if is_dry_run
            && rest.pods.is_none()
            && (self.access.copy_key || self.access.sync || self.access.sync_venv)
        {
            return Err(Error::usage(
                "--dry-run changes nothing on the hosts; leave out --copy-key, --sync and \
                 --sync-venv",
            ));
        }
        let (transport, is_unencrypted) = (self.transport, self.no_encryption);
        self.access.open(listed, HostSettings { transport, is_unencrypted, ..rest })
    }
}

impl HostAccess {
    /// Returns the hosts, after copying to them what the user has asked for. `listed` comes before
    /// the options. If another task of `srun` runs the job, this process exits.
    pub fn open(
        &self,
        listed: Option<Vec<ListedHost>>,
        rest: HostSettings,
    ) -> Result<Hosts, Error> {
        let (are_pods, listed) =
            (rest.pods.is_some(), rest.pods.as_ref().map(PodOptions::hosts).or(listed));
        let listed = if listed.is_some() { listed } else { self.listed()? };
        let usual = || PortRange::of_variable(variables::text(variables::PORTS));
        let ports = self.ports.map_or_else(usual, |ports| Ok(Some(ports))).map_err(Error::usage)?;
        let settings = HostSettings { ports, ..rest };
        let hosts = Hosts::choose(HostChoice { listed, engine: self.engine, settings })?;
        if hosts.is_left_to_another_task() {
            std::process::exit(0);
        } else if are_pods {
            return Ok(hosts);
        }
        self.provision(&hosts.others().collect::<Vec<_>>()).map(|()| hosts)
    }

    pub fn listed(&self) -> Result<Option<Vec<ListedHost>>, Error> {
        let is_file = |name: &&String| {
            (name.contains('/') || name.ends_with(".txt")) && Path::new(name).is_file()
        };
        if let Some(name) = self.hosts.iter().find(is_file) {
            return Err(Error::usage(format!(
                "-H takes names, and {name:?} is a file; write --host-file"
            )));
        }
        let invalid = |why| Error::usage(format!("-H: {why}"));
        let parse = || hosts::parse_list(&self.hosts.join(",")).map_err(invalid);
        let from_file = self.host_file.as_deref().map(read);
        from_file.or_else(|| (!self.hosts.is_empty()).then(parse)).transpose()
    }

    fn provision(&self, others: &[&str]) -> Result<(), Error> {
        if others.is_empty() && (self.copy_key || self.sync || self.sync_venv) {
            console::note("there is no other host, so nothing is copied");
            return Ok(());
        }
        let venv = self.sync_venv.then(FileTree::virtual_environment);
        let trees = [self.sync.then(FileTree::working_directory), venv];
        let trees = trees.into_iter().flatten().collect::<Result<Vec<_>, _>>()?;
        if self.copy_key {
            podrun_ssh::copy_key(others.iter().copied())?;
        }
        trees.iter().try_for_each(|tree| tree.copy_to(others))
    }
}

fn read(path: &Path) -> Result<Vec<ListedHost>, Error> {
    let text = text_file::read(path, MAX_FILE_MIB).map_err(Error::usage)?;
    hosts::parse_file(&text).map_err(|why| Error::usage(format!("the host file {path:?}: {why}")))
}
