//! The options that name hosts, and set them up.

use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};
use podrun_launch::provision::{self, Tree};
use podrun_launch::{HostChoice, Hosts, Outcome, refusal};
use podrun_layout::hosts::{self, ListedHost};

use crate::text_file;

const MAX_FILE_MIB: u64 = 16;

#[derive(Clone, Copy, ValueEnum)]
pub enum Engine {
    Local,
    Ssh,
    Mpi,
    Slurm,
}

#[derive(Clone, Copy, ValueEnum)]
enum Transport {
    Shm,
    Tcp,
    Mpi,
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
    /// What starts the job [default: slurm in an allocation, or else ssh for other hosts]
    #[arg(long, ignore_case = true)]
    pub engine: Option<Engine>,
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
    #[arg(long, ignore_case = true)]
    transport: Option<Transport>,
}

impl HostOptions {
    /// See [`HostAccess::open`].
    pub fn open(&self, rest: HostChoice, is_dry_run: bool) -> Result<Hosts, Outcome> {
        let transport = self.transport.map(|transport| match transport {
            Transport::Shm => podrun_launch::Transport::Shm,
            Transport::Tcp => podrun_launch::Transport::Tcp,
            Transport::Mpi => podrun_launch::Transport::Mpi,
        });
        if is_dry_run && (self.access.copy_key || self.access.sync || self.access.sync_venv) {
            return Err(refusal(
                "--dry-run changes nothing on the hosts; leave out --copy-key, --sync and \
                 --sync-venv",
            ));
        }
        self.access.open(HostChoice { transport, ..rest })
    }
}

impl HostAccess {
    /// The hosts, set up; those of `rest` if it lists any. Where another task of `srun` runs the
    /// job, the error is a success.
    pub fn open(&self, rest: HostChoice) -> Result<Hosts, Outcome> {
        let engine = self.engine.map(|engine| match engine {
            Engine::Local => podrun_launch::Engine::Local,
            Engine::Ssh => podrun_launch::Engine::Ssh,
            Engine::Mpi => podrun_launch::Engine::Mpi,
            Engine::Slurm => podrun_launch::Engine::Slurm,
        });
        let listed = if rest.listed.is_some() { rest.listed } else { self.listed()? };
        let hosts = Hosts::choose(HostChoice { listed, engine, ..rest })?;
        if hosts.is_left_to_another() {
            return Err(Outcome::default());
        }
        self.provision(&hosts.others().collect::<Vec<_>>()).map(|()| hosts)
    }

    pub fn listed(&self) -> Result<Option<Vec<ListedHost>>, Outcome> {
        let is_file = |name: &&String| {
            (name.contains('/') || name.ends_with(".txt")) && Path::new(name).is_file()
        };
        if let Some(name) = self.hosts.iter().find(is_file) {
            return Err(refusal(format!(
                "-H takes names, and {name:?} is a file; write --host-file"
            )));
        }
        let parse = || {
            hosts::parse_list(&self.hosts.join(",")).map_err(|why| refusal(format!("-H: {why}")))
        };
        self.host_file
            .as_deref()
            .map(read)
            .or_else(|| (!self.hosts.is_empty()).then(parse))
            .transpose()
    }

    fn provision(&self, others: &[&str]) -> Result<(), Outcome> {
        if others.is_empty() && (self.copy_key || self.sync || self.sync_venv) {
            podrun_launch::speech::note("there is no other host, so nothing is copied");
            return Ok(());
        }
        let trees = [self.sync.then(Tree::of_work), self.sync_venv.then(Tree::of_environment)];
        let trees = trees.into_iter().flatten().collect::<Result<Vec<_>, _>>()?;
        if self.copy_key {
            provision::copy_key(others.iter().copied())?;
        }
        trees.iter().try_for_each(|tree| tree.copy_to(others))
    }
}

fn read(path: &Path) -> Result<Vec<ListedHost>, Outcome> {
    let text = text_file::read(path, MAX_FILE_MIB).map_err(refusal)?;
    hosts::parse_file(&text).map_err(|why| refusal(format!("the host file {path:?}: {why}")))
}
