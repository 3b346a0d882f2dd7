//! Finds out what this host has, and whether it can run the job.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use podrun_console::Error;
use podrun_devices::claims::CurrentClaims;
use podrun_log::debug;
use podrun_net::{Interface, PortClaim};
use podrun_process::child;
use podrun_protocol::facts::Facts;
use podrun_protocol::{HostInfo, HostQuery, Program, facts};
use podrun_rendezvous::Router;
use rustix::process::{Resource, getrlimit};

use crate::mpi::find_open_mpi;

const QUERY_TIMEOUT: Duration = Duration::from_secs(20);

/// What the agent opens during the setup, and holds until the job ends.
#[derive(Default)]
pub(crate) struct JobResources {
    pub router: Option<Router>,
    pub mpirun: Option<PathBuf>,
    port_claim: Option<PortClaim>,
    cache_lock: Option<File>,
}

pub(super) fn collect(query: &HostQuery, resources: &mut JobResources) -> Result<HostInfo, Error> {
    let found = match query.uses_gpus {
        true => podrun_devices::inventory(),
        false => podrun_devices::cores_only().map(|inventory| (inventory, None)),
    };
    let (mut inventory, gpu_warning) = found.map_err(Error::usage)?;
    inventory.name = podrun_net::host_name();
    let program = query.program.as_ref();
    let file = program.map(Program::locate).transpose()?;
    debug!("{} cores, {} GPUs", inventory.usable_cores, inventory.gpus.len());
    file.iter().for_each(|file| debug!("the program is {}", file.display()));
    let no_port = |error| Error::new(format!("cannot get a port: {error}"));
    let claim = PortClaim::new(query.ports).map_err(no_port)?;
    let framework_port = resources.port_claim.insert(claim).port;
    let mut info = HostInfo {
        machine: podrun_net::network_id(),
        inventory,
        gpu_warning,
        warnings: Vec::new(),
        held: CurrentClaims::read(),
        framework_port,
        interfaces: Vec::new(),
        port: 0,
        facts: Facts::default(),
        limits: [Resource::Nofile, Resource::Nproc].map(|resource| getrlimit(resource).maximum),
        shm_bytes: shm_bytes(),
    };
    if let Some(cache) = program.and_then(|program| program.cache.as_ref()) {
        resources.cache_lock = Some(cache.open().map_err(|error| {
            let (directory, fix) = (cache.directory(), "choose a directory that you can write");
            Error::usage(format!("cannot keep a compile cache in {directory:?}: {error}; {fix}"))
        })?);
        info.warnings.extend(cache.security_warning());
    }
    if query.uses_mpi {
        let (mpirun, version) = find_open_mpi(program)?;
        resources.mpirun = Some(mpirun);
        info.facts.insert(facts::MPI.into(), version);
    }
    if let Some((key, id)) = query.listener {
        let router = resources.router.insert(Router::open(&key, id, query.ports).map_err(no_port)?);
        (info.interfaces, info.port) = (podrun_net::interfaces(), router.port());
    }
    choose_interfaces(query, &mut info)?;
    if query.wants_facts {
        info.facts.extend(program.map(facts::of_files).unwrap_or_default());
        info.facts.insert("the processor".into(), podrun_rendezvous::processor());
        let python = python_version(program, file.as_deref());
        info.facts.extend(python.map(|version| (facts::PYTHON.into(), version)));
    }
    Ok(info)
}

fn shm_bytes() -> Option<u64> {
    let Ok(found) = rustix::fs::statvfs("/dev/shm") else { return Some(0) };
    // A tmpfs without a limit has no blocks.
    (found.f_blocks > 0).then(|| found.f_blocks.saturating_mul(found.f_frsize))
}

/// Returns the version of `file` if that is a Python, or else of the first Python in `PATH`.
fn python_version(program: Option<&Program>, file: Option<&Path>) -> Option<String> {
    let is_python = |file: &&Path| {
        file.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"python"))
    };
    let usual =
        || ["python", "python3"].iter().find_map(|name| Program::tool(name, program).locate().ok());
    let python = file.filter(is_python).map(Path::to_owned).or_else(usual);
    let mut query = Command::new(python.filter(|_| program.is_none_or(|one| !one.is_podrun))?);
    query.arg("--version");
    Some(child::output(query, QUERY_TIMEOUT)?.trim_start_matches("Python ").into())
}

fn choose_interfaces(query: &HostQuery, info: &mut HostInfo) -> Result<(), Error> {
    for subnets in &query.subnets {
        let present = podrun_net::interfaces();
        let absence = || {
            let listed = present.iter().map(|one| format!("{} ({})", one.name, one.address));
            let listed = listed.collect::<Vec<_>>().join(", ");
            format!("the network {subnets} is not among this host's: {listed}")
        };
        if query.has_other_hosts {
            info.interfaces.retain(|interface| subnets.has(interface));
            if info.interfaces.is_empty() {
                return Err(Error::usage(absence() + "; name one of those, or none"));
            }
        } else if !present.iter().chain([&Interface::loopback()]).any(|one| subnets.has(one)) {
            info.warnings.push(absence() + "; a job on one host needs none");
        }
    }
    Ok(())
}
