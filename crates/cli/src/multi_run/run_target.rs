//! Where the jobs run: the options that are passed on to `podrun run`, and the partition.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Command};
use podrun_console::{self as console, Error};
use podrun_lab::jobs::CommandLine;
use podrun_launcher::{Hosts, KUBERNETES_ENGINE};
use podrun_net::is_this_host;
use podrun_partitions::{
    Partition, PartitionRequest, PartitionStore, Pool, canonical_host, check_name,
};
use podrun_protocol::Program;

use super::raw_options::{RawOptions, key};
use crate::exact::ExactOptions;
use crate::hosts::{HOST_OPTIONS, HostOptions};
use crate::stdout::print;
use crate::usage;
use crate::{limits, partition, program, run};

/// Each command sets these options itself.
const NOT_PASSED_ON: [&str; 7] =
    ["num-instances", "num-replicas", "devices-per-replica", "cache", "dry-run", "json", "program"];

#[derive(Args)]
#[command(next_help_heading = None)]
pub struct RunTarget {
    /// Take further options from this file [default: podrun.toml, if there is one]
    #[arg(long, value_name = "FILE")]
    settings: Option<PathBuf>,
    /// Show what would run, and start nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Give the result as JSON, and all else on stderr
    #[arg(long)]
    pub json: bool,
    /// Set a variable for the instances; NAME alone passes on its present value
    #[arg(short = 'x', value_name = "NAME[=VALUE]")]
    variables: Vec<OsString>,
    #[command(flatten)]
    exact: ExactOptions,
    /// Compute threads for each replica
    #[arg(long, value_name = "T", value_parser = usage::positive, help_heading = "Layout")]
    threads_per_replica: Option<usize>,
    /// Let a job's devices share GPUs, if there are too few
    #[arg(long, help_heading = "Layout")]
    share_gpus: bool,
    /// Run on this partition; one that does not exist is made, and removed at the end
    #[arg(long, value_name = "NAME", value_parser = check_name, help_heading = "Hosts")]
    pub partition: Option<String>,
    /// The host that keeps the partitions
    #[arg(long, value_name = "HOST", help_heading = "Hosts")]
    vipu_host: Option<String>,
    /// If GPUs or the partition are busy, wait for them, or for at most DURATION
    #[arg(long, value_name = "DURATION", num_args = 0..=1, require_equals = true, default_missing_value = "1y", value_parser = limits::duration, help_heading = "Hosts")]
    wait: Option<Duration>,
    #[command(flatten)]
    hosts: HostOptions,
}

/// A partition that was made for these jobs. Dropping it removes it.
pub struct TemporaryPartition(PartitionStore, Partition);

impl Drop for TemporaryPartition {
    fn drop(&mut self) {
        partition::remove_or_warn(&self.0, &self.1);
    }
}

impl RunTarget {
    /// Builds a job's `podrun run` line. The options in `own` come before those passed on.
    pub fn line(
        &self,
        raw: &RawOptions,
        own: Vec<String>,
        program: Vec<String>,
    ) -> Result<CommandLine, Error> {
        if self.hosts.access.engine == Some(KUBERNETES_ENGINE) {
            return Err(Error::usage(
                "this command cannot start jobs on Kubernetes; give `podrun run` for each of them",
            ));
        }
        let of_run = run::Options::augment_args(Command::new("run"));
        let goes_on = |name: &str| {
            // The partition determines the hosts.
            let is_replaced = self.partition.is_some() && HOST_OPTIONS.contains(&name);
            of_run.get_arguments().any(|one| key(one) == name)
                && !NOT_PASSED_ON.contains(&name)
                && !is_replaced
        };
        let [usual, named] = [None, self.vipu_host.as_deref()].map(partition::store);
        let is_usual = usual?.location.host() == named?.location.host();
        let store_host = self.vipu_host.clone().filter(|_| !is_usual);
        let options = [own, raw.words(goes_on)].concat();
        Ok(CommandLine { options, program, store_host, is_alone: false })
    }

    /// Prints `lines` for `--dry-run`.
    pub fn show(&self, lines: &[CommandLine]) -> Result<(), Error> {
        let texts: Vec<_> = lines.iter().map(CommandLine::text).collect();
        let as_json = || format!("{:#}", serde_json::json!({ "version": 1, "commands": texts }));
        print(&if self.json { as_json() } else { texts.join("\n") })
    }

    /// The hosts that the user has named.
    pub fn hosts(&self) -> Result<Vec<String>, Error> {
        Ok(self.hosts.access.listed()?.into_iter().flatten().map(|host| host.name).collect())
    }

    /// Whether a job may have instances on another host.
    pub fn may_leave_this_host(&self) -> Result<bool, Error> {
        let mut hosts = self.hosts()?;
        if let Some(name) = &self.partition {
            let store = partition::store(self.vipu_host.as_deref())?;
            hosts.push(store.location.host().into());
            hosts.extend(store.list()?.partition(name).iter().flat_map(|present| present.hosts()));
        }
        Ok(Hosts::is_in_allocation() || hosts.iter().any(|host| !is_this_host(host)))
    }

    /// Refuses a program that this host lacks, if it is to run only here.
    pub fn locate(&self, words: &[String]) -> Result<(), Error> {
        let variables = program::variables(&self.variables, &mut Vec::new())?;
        let name = words.first().filter(|name| !name.contains('{'));
        match name.filter(|_| self.partition.is_none()) {
            Some(name) if self.hosts()?.iter().all(|host| is_this_host(host)) => {
                Program { name: name.into(), variables, ..Program::default() }.locate().map(drop)
            }
            _ => Ok(()),
        }
    }

    /// Creates the partition with `devices`, enough for the largest job, unless it exists.
    pub fn reserve(&self, devices: usize) -> Result<Option<TemporaryPartition>, Error> {
        let Some(name) = &self.partition else { return Ok(None) };
        let (store, hosts) = (partition::store(self.vipu_host.as_deref())?, self.hosts()?);
        if let Ok(present) = store.list()?.partition(name) {
            let has = present.hosts();
            let named: Vec<_> = hosts.iter().map(|host| canonical_host(host)).collect();
            if named.is_empty()
                || (named.len() == has.len() && named.iter().all(|host| has.contains(host)))
            {
                return Ok(None);
            }
            let (has, named) = (has.join(","), named.join(","));
            return Err(Error::usage(format!(
                "partition {name} lies on {has}, and not on {named}; leave out --hosts, or name another"
            )));
        }
        let pool = if hosts.is_empty() { Pool::default() } else { Pool::Hosts(hosts) };
        let request =
            PartitionRequest { size: devices, pool, instances: None, shares_gpus: self.share_gpus };
        let made = partition::report_change(store.create(name, &request, false)?);
        let size = made.size();
        console::print(&format!("podrun: made partition {name}, of size {size}, until the end\n"));
        Ok(Some(TemporaryPartition(store, made)))
    }
}
