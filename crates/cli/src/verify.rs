//! `podrun verify`: whether a program gives the same bits on any layout.

use std::io;

use clap::Args;
use podrun_console::{self as console, Error};
use podrun_lab::verify::{self, Difference, LayoutSize, OTHER_SIZES, Stage, VerifyReport};
use podrun_launcher::{Hosts, Limits, Resources};
use podrun_layout::{InstanceCount, Inventory, Request, variables};
use podrun_process::child::internal_command;
use podrun_process::launchers::{Launchers, receive_job};
use podrun_protocol::Program;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::launching::{self, Counts};
use crate::limits::LimitOptions;
use crate::program::ProgramOptions;
use crate::stdout::print;
use crate::{partition, usage};

const MAX_STEPS: usize = 10_000;
/// With fewer micro-batches in a step, every layout would be aligned.
const FEWEST_PROCESSES: usize = 5;

#[derive(Args)]
#[command(after_help = "Example: podrun verify --steps 10 python train.py --epochs 1")]
pub struct Options {
    /// Optimizer steps to compare
    #[arg(long, value_name = "K", default_value = "5", value_parser = steps, allow_negative_numbers = true)]
    steps: usize,
    /// Show the program's output, on stderr
    #[arg(long)]
    show_output: bool,
    /// Let the runs change your files, with no overlay or copy between
    #[arg(long)]
    in_place: bool,
    /// Give the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    program: ProgramOptions,
    #[command(flatten, next_help_heading = "The first layout")]
    counts: Counts,
    #[command(flatten)]
    limits: LimitOptions,
}

/// One run, in a process of its own.
#[derive(Serialize, Deserialize)]
struct VerifyRun {
    request: Request,
    program: Program,
    limits: Limits,
    shows_output: bool,
}

pub fn verify(options: Options) -> Result<(), Error> {
    if !options.in_place {
        podrun_lab::isolation::enter_mount_namespace();
    }
    let (request, mut warnings) = (options.counts.request(1), Vec::new());
    let (inventory, _) = podrun_devices::inventory().map_err(Error::usage)?;
    let here = Inventory { name: podrun_net::host_name(), ..inventory };
    let shape =
        podrun_layout::plan(&request, std::slice::from_ref(&here)).map_err(Error::usage)?.shape;
    let first = LayoutSize::new(shape.num_instances, shape.num_replicas);
    let others = others_that_fit(first, request, &[here], &mut warnings)?;
    let is_alone = others.iter().chain([&first]).all(|size| size.instances == 1);
    if is_alone && options.program.exact.audit.is_some() {
        return Err(Error::usage("--audit needs two instances, and only one fits here; drop it"));
    }
    let is_exact = options.program.exact.exact;
    let mut program = options.program.parse(&mut warnings)?.ok_or_else(|| {
        Error::usage(
            "there is no program to verify; name one, as in `podrun verify python train.py`",
        )
    })?;
    program.locate()?;
    if is_exact {
        let processes = first.instances.max(FEWEST_PROCESSES).to_string();
        program.variables.push((variables::SCRIPT_PROCESSES.into(), processes.into()));
    }
    warnings.iter().for_each(console::warn);

    let limits = options.limits.limits();
    let launchers = Launchers::new()?;
    let report = verify::verify(
        &program,
        options.steps,
        (first, &others),
        options.in_place,
        |size, mut program, directory| {
            // One instance has nobody to audit it.
            program.variables.retain(|(name, _)| size.instances > 1 || name != variables::AUDIT);
            let (request, shows_output) = (resized(request, size), options.show_output);
            let mut launcher = internal_command("trial");
            launcher.stdout(io::stderr()).current_dir(directory);
            launchers.run(launcher, &VerifyRun { request, program, limits, shows_output })
        },
    )?;
    print(&if options.json { as_json(&report) } else { as_text(&report) })?;
    report.difference.map_or(Ok(()), |_| Err(Error::silent(1)))
}

pub fn trial() -> Result<(), Error> {
    let VerifyRun { request, program, limits, shows_output } = receive_job()?;
    let access = partition::device_access(&partition::store(None)?, None);
    let resources = Resources { request, hosts: Hosts::local()?, uses_gpus: true, access };
    let mut launch = launching::job_spec(program, resources, limits);
    launch.is_recorded = false;
    launch.warnings = None;
    launch.output.shown.retain(|_| shows_output);
    podrun_launcher::launch(launch).result
}

/// The other layouts that fit this host. Cores can be shared, but GPUs may be too few.
fn others_that_fit(
    first: LayoutSize,
    request: Request,
    here: &[Inventory],
    warnings: &mut Vec<String>,
) -> Result<Vec<LayoutSize>, Error> {
    let others = OTHER_SIZES.into_iter().filter(|&size| size != first);
    let (fitting, too_large): (Vec<_>, Vec<_>) =
        others.partition(|&size| podrun_layout::plan(&resized(request, size), here).is_ok());
    let fix = "set CUDA_VISIBLE_DEVICES= (empty) to verify on cores";
    if fitting.is_empty() {
        return Err(Error::usage(format!("this host's GPUs fit no second layout; {fix}")));
    }
    if !too_large.is_empty() {
        warnings.push(format!("there are too few GPUs for {}; {fix}", listed(&too_large)));
    }
    Ok(fitting)
}

fn resized(request: Request, size: LayoutSize) -> Request {
    let instances = InstanceCount::Exactly(size.instances);
    Request { instances, replicas: Some(size.replicas), ..request }
}

fn as_text(report: &VerifyReport) -> String {
    let Some(Difference { step, tensor, between, cause, relative_size }) = &report.difference
    else {
        let (first, others) = (report.runs[0], listed(&report.runs[2..]));
        let steps = podrun_layout::text::counted(report.steps, "step");
        return format!("same: {steps} gave the same bits twice on {first}, and on {others}");
    };
    let what = tensor.as_ref().map_or_else(String::new, |tensor| match tensor.stage {
        Stage::Start => format!(", in {} before the step", tensor.name),
        Stage::Gradient => format!(", in the gradient of {}", tensor.name),
        Stage::Buffer => format!(", in the buffer {}", tensor.name),
        Stage::Weight => format!(", in {} after the step", tensor.name),
        Stage::State => format!(", in the optimizer's state for {}", tensor.name),
    });
    let size = relative_size.map(|size| format!("\nsize: about {size:.0e} of that tensor's norm"));
    let size = size.unwrap_or_default();
    format!("failed: at step {step}{what}, between {between}\nlikely cause: {cause}{size}")
}

fn as_json(report: &VerifyReport) -> String {
    let VerifyReport { steps, runs, difference } = report;
    let same = difference.is_none();
    format!(
        "{:#}",
        json!({ "version": 1, "same": same, "steps": steps, "runs": runs, "difference": difference })
    )
}

fn listed(sizes: &[LayoutSize]) -> String {
    sizes.iter().map(LayoutSize::to_string).collect::<Vec<_>>().join(", ")
}

fn steps(text: &str) -> Result<usize, String> {
    usage::within(1..=MAX_STEPS, text)
}
