//! `podrun run`: any program, as a job.

use std::io::{self, Read, Write};
use std::ops::RangeInclusive;
use std::process::Stdio;

use clap::Args;
use podrun_launch::{Launch, Outcome, Program, Tags, refusal};
use podrun_layout::{Layout, ranges};

use crate::dry_run;
use crate::launching::{self, LayoutOptions};
use crate::limits::Supervision;
use crate::program::ProgramOptions;

#[derive(Args)]
#[command(after_help = "Example: podrun run -n 4 --output-from 0 python train.py --epochs 3")]
pub struct Options {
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

pub fn run(options: Options) -> Result<Outcome, Outcome> {
    if options.detach {
        return detach().map_err(|error| Outcome::failure(1, format!("cannot detach: {error}")));
    }
    launch(options)
}

pub fn launch(options: Options) -> Result<Outcome, Outcome> {
    prepare(options).map(podrun_launch::launch)
}

/// After a dry run, the error is a success.
pub fn prepare(options: Options) -> Result<Launch, Outcome> {
    let Options { layout, limits, output_from, .. } = options;
    let mut warnings = Vec::new();
    let program = options.program.parse(&mut warnings)?;
    if program.is_none() && !layout.dry_run {
        return Err(refusal(
            "there is no program to run; name one, as in `podrun run -n 2 python train.py`",
        ));
    }
    let demand = layout.demand(1, limits.min_hosts, true)?;
    let shown = output_from.clone().map(|list| list.0);
    let approve = move |layout: &Layout| {
        output_from
            .iter()
            .try_for_each(|list| list.check("--output-from", layout.shape.num_instances))
    };
    let Some(program) = program.clone().filter(|_| !layout.dry_run) else {
        // A dry run makes no directory.
        let program = program.map(|program| Program { cache: None, ..program });
        let mut plan = podrun_launch::plan(&demand, program.as_ref())?;
        plan.warnings.extend(warnings);
        approve(&plan.layout)?;
        return Err(dry_run::show(&plan, layout.json)?);
    };
    let mut launch = launching::launch_of(program, demand, limits.limits());
    (launch.warnings, launch.approve) = (Some(warnings), Box::new(approve));
    launch.is_detached = options.detach;
    launch.output.tags = if options.no_tags { Tags::Nothing } else { Tags::Numbers };
    launch.output.shown =
        if options.detach { Vec::new() } else { shown.unwrap_or(launch.output.shown) };
    Ok(launch)
}

/// The launcher is a child, which closes its stdout once the job has a name or has been refused.
fn detach() -> io::Result<Outcome> {
    let mut command = podrun_launch::ourselves("detached");
    command.args(std::env::args_os().skip(2)).stdin(Stdio::null()).stdout(Stdio::piped());
    let (mut launcher, mut name) = (command.spawn()?, Vec::new());
    launcher.stdout.take().map(|mut pipe| pipe.read_to_end(&mut name)).transpose()?;
    if name.is_empty() {
        return Ok(Outcome {
            code: launcher.wait()?.code().unwrap_or(1) as u8,
            ..Outcome::default()
        });
    }
    io::stdout().write_all(&name).map(|()| Outcome::default())
}

#[derive(Clone)]
pub struct InstanceList(pub Vec<RangeInclusive<usize>>);

impl InstanceList {
    pub fn check(&self, option: &str, num_instances: usize) -> Result<(), Outcome> {
        match self.0.iter().map(RangeInclusive::end).find(|&&last| last >= num_instances) {
            Some(last) => Err(refusal(format!(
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
