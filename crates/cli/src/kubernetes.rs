//! The options that run a job in pods on Kubernetes.

use std::path::PathBuf;

use clap::Args;
use podrun_console::Error;
use podrun_launcher::{KUBERNETES_ENGINE, MPI_ENGINE};
use podrun_protocol::pods::PodOptions;

use crate::hosts::HostAccess;
use crate::{limits, usage};

const MAX_HOSTS: usize = 5000;
const MAX_CORES: f64 = 100_000.0;

#[derive(Args, Default, PartialEq)]
#[command(next_help_heading = "Kubernetes")]
pub struct KubernetesOptions {
    /// Run in pods of this image, which must have podrun
    #[arg(long)]
    image: Option<String>,
    /// Pods to train in, each of which is a host [default: 1]
    #[arg(long, value_name = "H", value_parser = num_hosts, allow_negative_numbers = true)]
    num_hosts: Option<usize>,
    /// NVIDIA GPUs in each pod; without -n, each gets an instance
    #[arg(long, value_name = "COUNT", value_parser = usage::positive, allow_negative_numbers = true)]
    gpus_per_host: Option<usize>,
    /// Cores of each pod, such as 8 or 500m
    #[arg(long, value_name = "CORES", value_parser = millicores, allow_negative_numbers = true)]
    cores_per_host: Option<u64>,
    /// Memory of each pod, with its /dev/shm, such as 64GiB
    #[arg(long, value_name = "SIZE", value_parser = limits::size, allow_negative_numbers = true)]
    memory_per_host: Option<u64>,
    /// A Pod's manifest, with the volumes, tolerations, labels and all else for the pods
    #[arg(long, value_name = "FILE")]
    pod_template: Option<PathBuf>,
    /// The context of kubectl [default: its current one]
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
    /// The namespace [default: that of the context]
    #[arg(long, value_name = "NAME")]
    namespace: Option<String>,
}

impl KubernetesOptions {
    /// Returns `None` unless the job is to run in pods. Any of these options asks for that.
    pub fn pods(
        &self,
        access: &HostAccess,
        devices_per_replica: usize,
    ) -> Result<Option<PodOptions>, Error> {
        match access.engine {
            Some(KUBERNETES_ENGINE) => {}
            _ if *self == Self::default() => return Ok(None),
            None | Some(MPI_ENGINE) if self.image.is_some() || self.pod_template.is_some() => {}
            _ => {
                return Err(Error::usage(
                    "--num-hosts and the other options for pods need `--engine kubernetes --image IMAGE`; give those, or name the hosts with -H",
                ));
            }
        }
        if !access.hosts.is_empty() || access.host_file.is_some() {
            return Err(Error::usage(
                "Kubernetes chooses the nodes; drop -H and --host-file, and give --num-hosts",
            ));
        } else if access.copy_key || access.sync_venv {
            return Err(Error::usage(
                "a pod needs no key, and has the packages of its image; drop --copy-key and --sync-venv",
            ));
        }
        Ok(Some(PodOptions {
            name: format!("podrun-{:08x}", podrun_net::random_id().map_err(Error::new)? as u32),
            image: self.image.clone(),
            num_hosts: self.num_hosts.unwrap_or(1),
            slots: self.gpus_per_host.map(|gpus| (gpus / devices_per_replica.max(1)).max(1)),
            gpus: self.gpus_per_host,
            millicores: self.cores_per_host,
            memory_bytes: self.memory_per_host,
            template: self.pod_template.clone().map(Into::into),
            context: self.context.clone(),
            namespace: self.namespace.clone(),
            syncs: access.sync,
        }))
    }
}

pub fn num_hosts(text: &str) -> Result<usize, String> {
    usage::within(1..=MAX_HOSTS, text)
}

fn millicores(text: &str) -> Result<u64, &'static str> {
    let (number, unit) =
        text.trim().strip_suffix('m').map_or((text.trim(), 1000.0), |number| (number, 1.0));
    let count = number.parse::<f64>().ok().map(|number| (number * unit).round());
    let count = count.filter(|count| (1.0..=1000.0 * MAX_CORES).contains(count));
    count.map(|count| count as u64).ok_or("give a number of cores, such as 8, 0.5 or 500m")
}
