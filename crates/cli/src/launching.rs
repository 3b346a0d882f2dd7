//! Turns the layout options into a running job.

use std::ffi::OsString;
use std::time::Duration;

use clap::Args;
use podrun_console::Error;
use podrun_launcher::{HostSettings, Hosts, JobSpec, Limits, OutputOptions, Resources, Tags};
use podrun_layout::{InstanceCount, Request};
use podrun_net::is_this_host;
use podrun_partitions::check_name;
use podrun_protocol::Program;

use crate::hosts::HostOptions;
use crate::kubernetes::KubernetesOptions;
use crate::usage;
use crate::{limits, partition};

#[derive(Args)]
#[command(next_help_heading = "Layout")]
pub struct LayoutOptions {
    #[command(flatten)]
    pub counts: Counts,
    /// Show the layout, or on Kubernetes the manifests, and start nothing
    #[arg(long)]
    pub dry_run: bool,
    /// With --dry-run: show it as JSON
    #[arg(long, requires = "dry_run")]
    pub json: bool,
    /// Run on this partition's hosts and devices [default: on devices that are in none]
    #[arg(long, value_name = "NAME", conflicts_with_all = ["hosts", "host_file"], value_parser = check_name)]
    partition: Option<String>,
    /// If GPUs, the partition or the cluster are busy, wait for them, or for at most DURATION
    #[arg(long, value_name = "DURATION", num_args = 0..=1, require_equals = true, default_missing_value = "1y", value_parser = limits::duration)]
    wait: Option<Duration>,
    #[command(flatten)]
    hosts: HostOptions,
    #[command(flatten)]
    kubernetes: KubernetesOptions,
}

#[derive(Args)]
pub struct Counts {
    /// Processes in the job; `auto` is one per replica, on all devices [default: one per host or slot; demo: at least 2]
    #[arg(short = 'n', long, value_name = "N|auto", value_parser = instance_count, allow_negative_numbers = true)]
    pub num_instances: Option<InstanceCount>,
    /// Copies of the model in the job [default: one per instance]
    #[arg(short = 'r', long, value_name = "R", value_parser = usage::count, allow_negative_numbers = true)]
    pub num_replicas: Option<usize>,
    /// GPUs, or shares of the cores, for each replica
    #[arg(long, value_name = "D", default_value = "1", value_parser = usage::count, allow_negative_numbers = true)]
    pub devices_per_replica: usize,
    /// Compute threads for each replica; also sets OMP_NUM_THREADS
    #[arg(long, value_name = "T", value_parser = usage::count, allow_negative_numbers = true)]
    pub threads_per_replica: Option<usize>,
    /// Let the job's devices share GPUs, if there are too few
    #[arg(long)]
    pub share_gpus: bool,
}

impl Counts {
    pub fn request(&self, least_instances: usize) -> Request {
        Request {
            replicas: self.num_replicas,
            devices_per_replica: self.devices_per_replica,
            threads_per_replica: self.threads_per_replica,
            shares_gpus: self.share_gpus,
            ..Request::new(self.num_instances.unwrap_or(InstanceCount::PerSlot(least_instances)))
        }
    }
}

pub fn instance_count(text: &str) -> Result<InstanceCount, String> {
    if text.eq_ignore_ascii_case("auto") {
        return Ok(InstanceCount::Auto);
    }
    usage::count(text).map(InstanceCount::Exactly).map_err(|fix| format!("{fix}, or `auto`"))
}

impl LayoutOptions {
    /// Without `-n`, the job has one instance per slot or host, and at least `least_instances`.
    pub fn resources(
        &self,
        least_instances: usize,
        min_hosts: Option<usize>,
        uses_gpus: bool,
    ) -> Result<Resources, Error> {
        let request = self.counts.request(least_instances);
        request.check().map_err(Error::usage)?;
        let store = partition::store(None)?;
        let (mut access, mut listed) = (partition::device_access(&store, None), None);
        if self.dry_run && !is_this_host(store.location.host()) {
            // Reading the other partitions would take an ssh login, which a dry run avoids.
            access.read_partitions = None;
        }
        let pods = self.kubernetes.pods(&self.hosts.access, request.devices_per_replica)?;
        if let Some(name) = &self.partition {
            if Hosts::is_in_allocation() || pods.is_some() {
                return Err(Error::usage(
                    "under a scheduler, the allocation is the partition; leave out --partition",
                ));
            }
            let partition = store.get(name)?;
            listed = Some(partition.listed_hosts(request.devices_per_replica));
            access = partition::device_access(&store, Some(&partition));
        }
        (access.max_wait, access.wait_option) = (self.wait.unwrap_or_default(), Some("--wait"));
        let hosts = self.hosts.open(
            listed,
            HostSettings { min_hosts, pods, ..HostSettings::default() },
            self.dry_run,
        )?;
        Ok(Resources { request, hosts, uses_gpus, access })
    }
}

/// The launch of `program`, with every instance's output shown and tagged.
pub fn job_spec(program: Program, resources: Resources, limits: Limits) -> JobSpec {
    let shown = vec![0..=podrun_layout::limits::REPLICAS];
    JobSpec {
        name: None,
        program,
        resources,
        output: OutputOptions { tags: Tags::Numbers, directory: None, shown },
        limits,
        warnings: Some(Vec::new()),
        check_layout: Box::new(|_| Ok(())),
        is_recorded: true,
        is_detached: false,
        earlier: None,
        on_progress: None,
    }
}

/// Runs the job to its end, from here or from a pod.
pub fn launch(spec: JobSpec) -> Result<(), Error> {
    match spec.resources.hosts.settings().pods {
        Some(_) => podrun_kubernetes::launch(spec),
        None => podrun_launcher::launch(spec).result,
    }
}

/// The program `podrun internal ARGUMENTS`.
pub fn internal_program(arguments: Vec<OsString>) -> Program {
    let arguments = std::iter::once("internal".into()).chain(arguments).collect();
    Program { name: "podrun".into(), arguments, is_podrun: true, ..Program::default() }
}

/// Runs `podrun internal ARGUMENTS` as the job, and shows instance 0's output without tags.
pub fn launch_internal(
    arguments: Vec<OsString>,
    resources: Resources,
    limits: Limits,
) -> Result<(), Error> {
    let output = OutputOptions { tags: Tags::Nothing, directory: None, shown: vec![0..=0] };
    let spec = job_spec(internal_program(arguments), resources, limits);
    launch(JobSpec { output, ..spec })
}
