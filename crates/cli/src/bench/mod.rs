//! `podrun bench`: times a collective at each size, and checks its results.

mod timing;

use anyhow::Result;
use bytesize::ByteSize;
use clap::{Args, ValueEnum};
use podrun::Instance;
use podrun_console::Error;
use podrun_launcher::{HostSettings, Resources};
use podrun_layout::text::counted;
use podrun_layout::{InstanceCount, Request};
use serde_json::json;

use self::timing::{BATCHES, Collective};
use crate::hosts::HostOptions;
use crate::kubernetes::KubernetesOptions;
use crate::launching;
use crate::limits;

const SIZES: (u64, u64) = (8, 16 << 30);

#[derive(Args)]
#[command(after_help = "Example: podrun bench -n 4 --max-size 1MiB")]
pub struct Options {
    /// Processes in the job; `auto` is one per core [default: one per host or slot, and at least 2]
    #[arg(short = 'n', long, value_name = "N|auto", value_parser = launching::instance_count, allow_negative_numbers = true)]
    num_instances: Option<InstanceCount>,
    /// The first size; each next one is twice as large [default: 8]
    #[arg(long, value_name = "SIZE", value_parser = size, conflicts_with = "sizes")]
    min_size: Option<usize>,
    /// The largest size; each instance needs this much memory [default: 256MiB]
    #[arg(long, value_name = "SIZE", value_parser = size, conflicts_with = "sizes")]
    max_size: Option<usize>,
    #[command(flatten)]
    measuring: MeasureOptions,
    #[command(flatten)]
    hosts: HostOptions,
    #[command(flatten)]
    kubernetes: KubernetesOptions,
}

#[derive(Args)]
pub struct MeasureOptions {
    /// What to time
    #[arg(long, value_name = "NAME", default_value = "all-reduce")]
    collective: Collective,
    /// Time these sizes only, such as 4KiB,100MiB
    #[arg(long, value_name = "SIZE,...", value_parser = size, value_delimiter = ',')]
    sizes: Vec<usize>,
    /// Print the results as JSON
    #[arg(long)]
    json: bool,
}

fn size(text: &str) -> Result<usize, &'static str> {
    let bytes = limits::bytes(text).map(|size| size.0);
    let bytes = bytes.filter(|bytes| (SIZES.0..=SIZES.1).contains(bytes) && bytes % 4 == 0);
    bytes
        .map(|bytes| bytes as usize)
        .ok_or("give a multiple of 4 bytes from 8 to 16GiB, such as 64KiB")
}

impl Options {
    fn sizes(&self) -> Result<Vec<usize>, Error> {
        let MeasureOptions { collective, sizes, .. } = &self.measuring;
        let (least, most) = (self.min_size.unwrap_or(8), self.max_size.unwrap_or(256 << 20));
        if *collective == Collective::Barrier {
            let is_sized = !sizes.is_empty() || self.min_size.or(self.max_size).is_some();
            return if is_sized {
                Err(Error::usage("a barrier has no size; give none"))
            } else {
                Ok(vec![])
            };
        } else if least > most {
            return Err(Error::usage(
                "--min-size is above --max-size; lower the one, or raise the other",
            ));
        }
        let doubling = std::iter::successors(Some(least), |size| Some(size * 2));
        let doubling = doubling.take_while(|&size| size <= most);
        Ok(if sizes.is_empty() { doubling.collect() } else { sizes.clone() })
    }
}

fn name(collective: Collective) -> String {
    collective.to_possible_value().expect("none is skipped").get_name().into()
}

pub fn launch(options: &Options) -> Result<(), Error> {
    let MeasureOptions { collective, json, .. } = options.measuring;
    let mut arguments = vec!["bench".into(), format!("--collective={}", name(collective))];
    arguments.extend(options.sizes()?.iter().map(|size| format!("--sizes={size}")));
    arguments.extend(json.then(|| "--json".into()));
    let request = Request::new(options.num_instances.unwrap_or(InstanceCount::PerSlot(2)));
    let pods = options.kubernetes.pods(&options.hosts.access, 1)?;
    let hosts =
        options.hosts.open(None, HostSettings { pods, ..HostSettings::default() }, false)?;
    let access = crate::partition::device_access(&crate::partition::store(None)?, None);
    let resources = Resources { request, hosts, uses_gpus: false, access };
    let arguments = arguments.into_iter().map(Into::into).collect();
    launching::launch_internal(arguments, resources, limits::default())
}

/// Runs the benchmark in one instance.
pub fn measure(options: &MeasureOptions) -> Result<()> {
    let job = podrun::init()?;
    let (instances, kernel) = (job.num_instances(), podrun_collective::instruction_set());
    let (collective, is_first) = (name(options.collective), job.instance() == Instance(0));
    if is_first && !options.json {
        println!("{collective}, f32, {}, {kernel} kernel", counted(instances, "instance"));
        println!(
            "{:>10} {:>12} {:>12} {:>12} {:>8}",
            "size", "median us", "least us", "most us", "GB/s"
        );
    }
    let mut rows = Vec::new();
    for &bytes in if options.sizes.is_empty() { &[0][..] } else { &options.sizes } {
        let times = timing::time_batches(&job, options.collective, bytes)?;
        let [least, median, most] = [0, BATCHES / 2, BATCHES - 1].map(|rank| times[rank] * 1e6);
        let rate = bytes as f64 / median / 1e3;
        if is_first && !options.json {
            let size = ByteSize(bytes as u64).to_string().replace(".0 ", " ");
            println!("{size:>10} {median:>12.2} {least:>12.2} {most:>12.2} {rate:>8.2}");
        }
        rows.push(json!({
            "bytes": bytes, "median_us": median, "least_us": least, "most_us": most, "gb_per_s": rate,
        }));
    }
    match (is_first, options.json) {
        (true, true) => println!(
            "{:#}",
            json!({
                "version": 1, "collective": collective, "num_instances": instances, "kernel": kernel,
                "sizes": rows,
            })
        ),
        (true, false) if options.collective != Collective::Barrier => {
            println!("the results are right")
        }
        _ => {}
    }
    Ok(())
}
