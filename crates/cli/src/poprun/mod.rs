//! `poprun`: turns a PopRun line into the launch that `podrun run` would make.

mod config;
mod log;
mod mpi_arguments;
mod options;
mod partition;
mod topology;
mod unused;

use std::env;
use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;

use clap::{ArgMatches, CommandFactory, FromArgMatches};
use podrun_console::Error;
use podrun_launcher::{HostSettings, Hosts, JobSpec, MPI_ENGINE, Resources, Tags, engine_names};
use podrun_layout::text::counted;
use podrun_layout::{Binding, InstanceCount, Layout, Request, variables};
use podrun_protocol::Program;

use self::mpi_arguments::MpiArguments;
use self::options::{LayoutOptions, Options, ProcessPlacement, VersionFormat};
use self::partition::{PartitionLease, Requirements};
use crate::hosts::HostAccess;
use crate::stdout::print;
use crate::usage;
use crate::{cache, launching, limits};

pub fn parser() -> clap::Command {
    Options::command()
}

pub fn main(words: &[OsString]) -> Result<(), Error> {
    log::start();
    run(words).inspect_err(|_| log::show_all())
}

/// Parses the options, with those of the config file that they name.
fn parse(words: &[OsString]) -> Result<(Options, ArgMatches), Error> {
    let parse = |words: &[OsString]| {
        let matches = usage::matches(parser(), words)?;
        Ok::<_, Error>((Options::from_arg_matches(&matches).map_err(Error::usage)?, matches))
    };
    let (mut options, mut matches) = parse(words)?;
    if let Some(path) = &options.files.import_config {
        let has_hosts = options.hosts.host.is_some() || options.hosts.host_file.is_some();
        (options, matches) = parse(&[&config::import(path, has_hosts)?, words].concat())?;
    }
    Ok((options, matches))
}

fn run(words: &[OsString]) -> Result<(), Error> {
    let (options, matches) = parse(words)?;
    let may_replace = options.files.overwrite_config == Some(true);
    let export = |path: &PathBuf| config::export(path, &matches, may_replace);
    let verbosity = usize::from(options.verbose) + 2 * usize::from(options.vv);
    log::set_level(verbosity)?;
    if options.version || options.version_format.is_some() {
        return print(&version(options.version_format));
    }
    let Some((name, arguments)) = options.command.split_first() else {
        let why = "there is no program to run; name one, as in `poprun python3 train.py`";
        let path = options.files.export_config.as_ref().ok_or_else(|| Error::usage(why))?;
        return export(path);
    };
    let (layout, mut warnings) = (&options.layout, Vec::new());
    let mpi = mpi_arguments::sort(&options.mpi, layout.num_instances, &mut warnings)?;
    let request = request(layout, &mpi)?;
    let shown = options.files.only_output_from_instance.clone();
    shown
        .iter()
        .try_for_each(|list| list.check("--only-output-from-instance", layout.num_instances))?;
    let mut program = Program {
        name: name.clone(),
        arguments: arguments.into(),
        variables: mpi.variables.clone(),
        own_variables: mpi.own_variables.clone(),
        cache: cache::chosen(options.files.executable_cache_path.clone())?,
        ..Program::default()
    };
    options.files.export_config.iter().try_for_each(export)?;
    unused::report(&options, &mpi);

    let (resources, lease) = resources(&options, request, &mpi, &mut program)?;
    let mut launch = launching::job_spec(program, resources, limits::default());
    (launch.output.tags, launch.output.directory) = (Tags::OfOpenMpi, mpi.output_directory);
    launch.output.shown = shown.map_or(launch.output.shown, |list| list.0);
    let prints_topology = options.files.print_topology.unwrap_or(verbosity > 1);
    let check_layout = Box::new(move |layout: &Layout| {
        let _ = prints_topology.then(|| io::stderr().write_all(topology::table(layout).as_bytes()));
        Ok(())
    });
    let outcome =
        podrun_launcher::launch(JobSpec { warnings: Some(warnings), check_layout, ..launch });
    drop(lease);
    outcome.result
}

fn request(layout: &LayoutOptions, mpi: &MpiArguments) -> Result<Request, Error> {
    let stats = layout.process_placement.map(|way| way == ProcessPlacement::Spreadnuma);
    let binding = match stats.or(layout.numa_aware) {
        Some(true) => Binding::CoresAndMemory,
        None if !mpi.is_unbound => Binding::Cores,
        _ => Binding::Nothing,
    };
    let request = Request {
        replicas: Some(layout.num_replicas),
        devices_per_replica: layout.ipus_per_replica,
        shares_gpus: layout.share_gpus == Some(true),
        binding,
        ..Request::new(InstanceCount::Exactly(layout.num_instances))
    };
    // The limits are checked first, so that no fix suggests a number beyond them.
    for alone in [
        Request { replicas: None, ..request },
        Request { instances: InstanceCount::Auto, ..request },
    ] {
        let in_our_words =
            |error: podrun_layout::PlanError| error.to_string().replace("--devices-", "--ipus-");
        alone.check().map_err(|error| Error::usage(in_our_words(error)))?;
    }
    topology::check_shares(1, layout.num_instances, layout.num_replicas).map(|()| request)
}

/// Chooses the hosts and the partition, and adds their variables to `program`.
fn resources(
    options: &Options,
    request: Request,
    mpi: &MpiArguments,
    program: &mut Program,
) -> Result<(Resources, Option<PartitionLease>), Error> {
    let LayoutOptions { num_instances, num_replicas, ipus_per_replica, .. } = options.layout;
    let engine = engine(program, mpi)?;
    let has_hosts = options.hosts.host.is_some() || options.hosts.host_file.is_some();
    // PODRUN_ENGINE=ssh may be meant for other commands, which name hosts.
    let engine = engine.filter(|&engine| has_hosts || engine != "ssh");
    let access = HostAccess {
        hosts: options.hosts.host.iter().cloned().collect(),
        host_file: options.hosts.host_file.clone(),
        engine,
        copy_key: options.hosts.distribute_ssh_key == Some(true),
        sync_venv: options.hosts.synchronise_python_venv == Some(true),
        ..HostAccess::default()
    };
    let listed = access.listed()?;
    listed
        .iter()
        .try_for_each(|all| topology::check_shares(all.len(), num_instances, num_replicas))?;
    let network = mpi.data_network.iter().chain(&mpi.control_network).next();
    let subnets: Vec<_> = options.hosts.host_subnet.iter().chain(network).cloned().collect();
    let open = |listed| {
        let (subnets, mpi) = (subnets.clone(), mpi.rest.clone());
        access.open(listed, HostSettings { subnets, mpi, ..HostSettings::default() })
    };
    // The key must be on the hosts before they are asked for their devices.
    let named = listed.clone().map(|all| open(Some(all))).transpose()?;

    let is_offline = options.vipu.offline_mode == Some(true);
    let hosts = listed.map(|all| all.into_iter().map(|host| host.name).collect());
    let (devices, shares_gpus) = (num_replicas * ipus_per_replica, request.shares_gpus);
    let need = Requirements { program, shares_gpus, instances: num_instances, devices, hosts };
    let lease = (!is_offline && !Hosts::is_in_allocation())
        .then(|| PartitionLease::take(options, &need))
        .transpose()?;
    let partition = lease.as_ref().and_then(|lease| lease.partition.as_ref());
    if partition.is_none() {
        unused::report_without_partition(&options.vipu);
    }
    let mut hosts = named.map_or_else(|| open(partition.map(|one| one.listed_hosts(1))), Ok)?;
    hosts.ignore_slots();
    topology::check_shares(hosts.listed().len(), num_instances, num_replicas)?;

    let mut ours = lease.iter().flat_map(PartitionLease::variables).collect::<Vec<_>>();
    ours.extend(is_offline.then(|| ("CUDA_VISIBLE_DEVICES".into(), String::new())));
    // Open MPI 4 reads the first variable, and Open MPI 5 the second.
    for name in ["OMPI_MCA_oob_tcp_if_include", "PRTE_MCA_prte_if_include"] {
        let network = mpi.control_network.as_ref().filter(|_| hosts.listed().len() > 1);
        ours.extend(network.map(|network| (name.into(), network.to_string())));
    }
    program
        .variables
        .splice(..0, ours.into_iter().map(|(name, value)| (name.into(), value.into())));
    let names: Vec<_> = hosts.listed().iter().map(|host| &*host.name).collect();
    let with = if engine == Some(MPI_ENGINE) { "with" } else { "without" };
    let counts = [counted(num_instances, "instance"), counted(num_replicas, "replica")];
    log::debug(&format!("{} on {}, {with} Open MPI", counts.join(" and "), names.join(",")));
    let access = lease.as_ref().map(PartitionLease::access).unwrap_or_default();
    Ok((Resources { request, hosts, uses_gpus: !is_offline, access }, lease))
}

/// The engine to use. `None` lets podrun choose among those other than Open MPI.
fn engine(program: &Program, mpi: &MpiArguments) -> Result<Option<&'static str>, Error> {
    let chosen = variables::text("PODRUN_ENGINE");
    let engine = match &chosen {
        Some(name) => {
            Some(engine_names().find(|one| one.eq_ignore_ascii_case(name)).ok_or_else(|| {
                let names = engine_names().collect::<Vec<_>>().join(", ");
                Error::usage(format!("PODRUN_ENGINE is {name:?}; set it to one of {names}"))
            })?)
        }
        None => podrun_agent::find_open_mpi(Some(program)).is_ok().then_some(MPI_ENGINE),
    };
    match mpi.rest.arguments().next() {
        Some(word) if engine != Some(MPI_ENGINE) => {
            let fix = if chosen.is_some() { "set PODRUN_ENGINE to mpi" } else { "install it" };
            Err(Error::usage(format!(
                "the MPI argument {word:?} needs Open MPI; {fix}, or leave the argument out"
            )))
        }
        _ => Ok(engine),
    }
}

fn version(form: Option<VersionFormat>) -> String {
    let (version, system) = (env!("CARGO_PKG_VERSION"), format!("{}-linux", env::consts::ARCH));
    match form.unwrap_or(VersionFormat::Text) {
        VersionFormat::Text => format!("poprun {version}"),
        VersionFormat::FullText => {
            format!("poprun {version}\nprovided by: podrun {version}\nsystem: {system}")
        }
        VersionFormat::FullJson => {
            format!(
                "{:#}",
                serde_json::json!({ "name": "poprun", "version": version, "provided_by": "podrun", "system": system })
            )
        }
    }
}
