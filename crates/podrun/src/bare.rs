//! Reads what torchrun, `mpirun` or `srun` has told this process.

use std::env;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;
use std::process::{Command, Stdio};

use podrun_collective::{Contact, Error, Result};
use podrun_layout::variables::{self, text};
use podrun_layout::{Instance, hosts, limits};
use podrun_net::Key;

const LEAST_SECRET_BYTES: usize = 16;
/// Where the port of a Slurm step lies: below those that the kernel hands out.
const STEP_PORTS: std::ops::Range<u16> = 20_000..30_000;

pub(crate) struct Started {
    pub instance: Instance,
    pub instances: usize,
    pub contact: Contact,
}

/// What a launcher has said of this process, before it has met the others.
#[derive(Clone, Copy)]
pub struct Place {
    /// Its number.
    pub instance: Instance,
    /// How many there are.
    pub instances: usize,
    /// Its number on its host, or 0 if the launcher does not say.
    pub on_host: usize,
    contact: Way,
}

type Way = fn() -> Result<Contact>;

/// `None` if this process is alone.
pub(crate) fn detect() -> Result<Option<Started>> {
    let started = |Place { instance, instances, contact, .. }| {
        Ok(Started { instance, instances, contact: contact()? })
    };
    place()?.map(started).transpose()
}

/// `None` if this process is alone. torchrun comes first, since the others may have started it.
pub fn place() -> Result<Option<Place>> {
    let by_pmi: Way = || if is_in_step() { by_slurm() } else { by_master() };
    let launchers: [([&str; 3], Way); 4] = [
        (["RANK", "WORLD_SIZE", "LOCAL_RANK"], by_master),
        (["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"], || {
            Ok(Contact::Mpi)
        }),
        (["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"], by_pmi),
        // A batch script has a SLURM_PROCID too, but no step.
        (["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"], by_slurm),
    ];
    for ([rank_name, size_name, local_name], contact) in launchers {
        let (Some(rank), Some(instances)) = (number(rank_name), number(size_name)) else {
            continue;
        };
        if rank >= instances || instances > limits::REPLICAS {
            return Err(Error::Setup(format!(
                "{rank_name} is {rank} and {size_name} is {instances}, which do not fit; mend or \
                 unset them"
            )));
        }
        let on_host = number(local_name).or_else(|| number("SLURM_LOCALID")).unwrap_or(0);
        let place = Place { instance: Instance(rank), instances, on_host, contact };
        return Ok((instances > 1).then_some(place));
    }
    // Each process would train on its own, and nobody would notice.
    match number("WORLD_SIZE").filter(|_| env::var_os("SLURM_JOB_ID").is_none()) {
        Some(size @ 2..) => Err(Error::Setup(format!(
            "WORLD_SIZE is {size}, but RANK is not set; start the program with a launcher, or \
             unset WORLD_SIZE to run alone"
        ))),
        _ => Ok(None),
    }
}

fn number(name: &str) -> Option<usize> {
    text(name)?.parse().ok()
}

fn is_in_step() -> bool {
    text("SLURM_STEP_NODELIST").is_some()
}

/// `MASTER_PORT` itself belongs to PyTorch's store.
fn by_master() -> Result<Contact> {
    let port = text("MASTER_PORT").and_then(|port| port.parse::<u16>().ok());
    let (host, port) = text("MASTER_ADDR").zip(port).ok_or_else(|| {
        Error::Setup(
            "this process is one of several, and cannot find the first; set MASTER_ADDR and \
             MASTER_PORT, or start the program with `podrun run`"
                .into(),
        )
    })?;
    let key = key(&["MASTER_PORT", "TORCHELASTIC_RUN_ID"])?;
    Ok(Contact::Tcp {
        hosts: vec![host.replace(['[', ']'], "")],
        first_port: port.wrapping_add(1),
        key,
    })
}

fn by_slurm() -> Result<Contact> {
    let key = key(&["SLURM_JOB_ID", "SLURM_STEP_ID"])?;
    let nodes = hosts::parse_list(&text("SLURM_STEP_NODELIST").unwrap_or_default());
    let node = nodes
        .map_err(|why| Error::Setup(format!("SLURM_STEP_NODELIST: {why}")))?
        .swap_remove(0)
        .name;
    // A node's name in Slurm need not be one that resolves, or only to loopback.
    let resolves = || {
        std::net::ToSocketAddrs::to_socket_addrs(&(&*node, 0))
            .is_ok_and(|mut all| all.any(|one| !one.ip().is_loopback()))
    };
    let host = if resolves() { None } else { slurm_address(&node) };
    let first_port = STEP_PORTS.start + (key.label() % STEP_PORTS.len() as u64) as u16;
    Ok(Contact::Tcp { hosts: host.into_iter().chain([node]).collect(), first_port, key })
}

fn slurm_address(node: &str) -> Option<String> {
    let shown = Command::new("scontrol")
        .args(["show", "node", node])
        .stderr(Stdio::null())
        .output()
        .ok()?;
    let text = String::from_utf8_lossy(&shown.stdout);
    text.split_whitespace().find_map(|field| field.strip_prefix("NodeAddr=")).map(Into::into)
}

/// The variables with `names` tell this job from the user's others.
fn key(names: &[&str]) -> Result<Key> {
    let name: Vec<_> = names.iter().map(|name| text(name).unwrap_or_default()).collect();
    let fix = format!(
        "set {} to one random text of {LEAST_SECRET_BYTES} characters or more",
        variables::SECRET
    );
    let secret = match text(variables::SECRET) {
        Some(secret) if secret.len() >= LEAST_SECRET_BYTES => secret.into_bytes(),
        Some(_) => return Err(Error::Setup(format!("the job's secret is too short; {fix}"))),
        None => podrun_record::home().and_then(|home| stored_secret(&home)).map_err(|error| {
            Error::Setup(format!(
                "cannot keep a secret for the job in the home directory: {error}; {fix}"
            ))
        })?,
    };
    Ok(Key::derive(name.join(" ").as_bytes(), &secret))
}

/// Made on first use. Of many who make it at once, on any hosts, one wins.
fn stored_secret(home: &Path) -> io::Result<Vec<u8>> {
    let path = home.join("secret");
    if !path.exists() {
        let secret = blake3::Hash::from_bytes(podrun_net::random_bytes()?).to_hex();
        let draft = home.join(format!("secret-{:016x}", podrun_net::random_id()?));
        DirBuilder::new().recursive(true).mode(0o700).create(home)?;
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
        let linked = writeln!(file, "{secret}")
            .and_then(|()| file.sync_all())
            .and_then(|()| fs::hard_link(&draft, &path));
        fs::remove_file(draft)?;
        linked.or_else(|error| {
            if error.kind() == io::ErrorKind::AlreadyExists { Ok(()) } else { Err(error) }
        })?;
    }
    Ok(fs::read(path)?.trim_ascii().to_vec())
}
