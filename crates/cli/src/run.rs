//! `podrun run`: any program, as a job.

use std::io::{self, Read, Write};
use std::ops::RangeInclusive;
use std::process::Stdio;

use clap::Args;
use podrun_console::Error;
use podrun_launcher::{JobSpec, Tags};
use podrun_layout::{Layout, ranges};
use podrun_process::child::internal_command;
use podrun_protocol::Program;

use crate::dry_run;
use crate::launching::{self, LayoutOptions};
use crate::limits::Supervision;
use crate::program::ProgramOptions;

#[derive(Args)]
#[command(after_help = "Example: podrun run -n 4 --output-from 0 python train.py --epochs 3")]
pub struct Options {
    /// A name for the job, which `status`, `logs`, `stop`, `resize` and `report` take
    #[arg(long, value_name = "TEXT", value_parser = name, conflicts_with = "dry_run")]
    name: Option<String>,
    /// Show only these instances' output, such as 0 or 0,2-3; a failure's cause is always shown
    #[arg(long, value_name = "INSTANCES", value_parser = instance_list, allow_negative_numbers = true, conflicts_with = "detach")]
    output_from: Option<InstanceList>,
    /// Do not start each line with its instance's number
    #[arg(long, conflicts_with = "detach")]
    no_tags: bool,
    /// Print the job's name and return; `podrun logs`, `status` and `stop` take that name
    #[arg(long, conflicts_with = "dry_run")]
    detach: bool,
    #[command(flatten)]
    program: ProgramOptions,
    #[command(flatten)]
    layout: LayoutOptions,
    #[command(flatten)]
    limits: Supervision,
}

pub fn run(options: Options) -> Result<(), Error> {
    if options.detach {
        return detach().map_err(|error| Error::new(format!("cannot detach: {error}")))?;
    }
    launch(options)
}

pub fn launch(options: Options) -> Result<(), Error> {
    prepare(options)?.map_or(Ok(()), launching::launch)
}

/// Returns the job to launch, or `None` after a dry run.
pub fn prepare(options: Options) -> Result<Option<JobSpec>, Error> {
    let Options { layout, limits, output_from, .. } = options;
    let mut warnings = Vec::new();
    let program = options.program.parse(&mut warnings)?;
    if program.is_none() && !layout.dry_run {
        return Err(Error::usage(
            "there is no program to run; name one, as in `podrun run -n 2 python train.py`",
        ));
    }
    let resources = layout.resources(1, limits.min_hosts, true)?;
    let shown = output_from.clone().map(|list| list.0);
    let check_layout = move |layout: &Layout| {
        let instances = layout.shape.num_instances;
        output_from.iter().try_for_each(|list| list.check("--output-from", instances))
    };
    let Some(program) = program.clone().filter(|_| !layout.dry_run) else {
        if resources.hosts.settings().pods.is_some() {
            return dry_run::show_manifests(&resources, &limits.limits(), layout.json)
                .map(|()| None);
        }
        // A dry run must not create the cache's directory.
        let program = program.map(|program| Program { cache: None, ..program });
        let mut plan = podrun_launcher::dry_run(&resources, program.as_ref())?;
        plan.warnings.extend(warnings);
        check_layout(&plan.layout)?;
        return dry_run::show(&plan, layout.json).map(|()| None);
    };
    let mut launch = launching::job_spec(program, resources, limits.limits());
    (launch.warnings, launch.check_layout) = (Some(warnings), Box::new(check_layout));
    (launch.name, launch.is_detached) = (options.name, options.detach);
    launch.output.tags = if options.no_tags { Tags::Nothing } else { Tags::Numbers };
    launch.output.shown =
        if options.detach { Vec::new() } else { shown.unwrap_or(launch.output.shown) };
    Ok(Some(launch))
}

/// The launcher is a child, which closes its stdout once the job has a name or has been refused.
fn detach() -> io::Result<Result<(), Error>> {
    let mut command = internal_command("detached");
    command.args(std::env::args_os().skip(2)).stdin(Stdio::null()).stdout(Stdio::piped());
    let (mut launcher, mut name) = (command.spawn()?, Vec::new());
    launcher.stdout.take().map(|mut pipe| pipe.read_to_end(&mut name)).transpose()?;
    if name.is_empty() {
        let code = launcher.wait()?.code().unwrap_or(1) as u8;
        return Ok(if code == 0 { Ok(()) } else { Err(Error::silent(code)) });
    }
    io::stdout().write_all(&name).map(Ok)
}

fn name(text: &str) -> Result<String, &'static str> {
    match text.trim() {
        name if name.eq_ignore_ascii_case("last") => {
            Err("that means the newest job; choose another name")
        }
        name if !(1..=100).contains(&name.chars().count()) || name.contains(char::is_control) => {
            Err("give 1 to 100 characters, on one line")
        }
        name => Ok(name.into()),
    }
}

#[derive(Clone)]
pub struct InstanceList(pub Vec<RangeInclusive<usize>>);

impl InstanceList {
    pub fn check(&self, option: &str, num_instances: usize) -> Result<(), Error> {
        match self.0.iter().map(RangeInclusive::end).find(|&&last| last >= num_instances) {
            Some(last) => Err(Error::usage(format!(
                "{option} names instance {last}, which the job lacks; choose from {}",
                ranges::format(0..num_instances)
            ))),
            None => Ok(()),
        }
    }
}

pub fn instance_list(text: &str) -> Result<InstanceList, &'static str> {
    let list = ranges::parse(text).filter(|list| !list.is_empty());
    list.map(InstanceList).ok_or("give instances' numbers, such as 0 or 0,2-3")
}
