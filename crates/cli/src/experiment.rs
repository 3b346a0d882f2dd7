//! `podrun experiment`: a named, repeatable training run.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use clap::{CommandFactory, Parser};
use podrun_lab::experiment::{Experiment, Layout, Run, Training, Wish};
use podrun_lab::figures::rounded;
use podrun_lab::jobs::{Job, Jobs, Line, Shown};
use podrun_launch::provision::Tree;
use podrun_launch::{Outcome, is_here, speech};
use podrun_layout::{InstanceCount, Request};
use serde_json::json;

use crate::limits::Supervision;
use crate::series::{Given, Shared};
use crate::stdout::{print, table};
use crate::usage::{self, positive, refusal};

const MAX_SEEDS: usize = 100;
const MOST_RANDOM_SEED: u64 = 1_000_000;
/// What makes an experiment the one that it is.
const FIXED: [&str; 5] = ["config", "seed", "num-seeds", "experiment-name", "program"];
const COUNTS: [&str; 3] = ["total-ipus", "num-replicas", "num-instances"];
/// What says what to do this once.
const NOT_STORED: [&str; 5] = ["resume", "replay", "dry-run", "json", "base-dir"];

/// Start a named, repeatable training run; or resume or replay one
#[derive(Parser)]
#[command(
    name = "experiment",
    after_help = "Example: podrun experiment --config resnet8_test --total-devices 2 --seed 1,2,3 python train.py"
)]
pub struct Options {
    /// The program's config [default: resnet50_16ipus_8k_bn_pipeline]
    #[arg(long, value_name = "NAME")]
    config: Option<String>,
    /// A seed, or several such as 1,2,3 or 1-5 [default: a random one]
    #[arg(long, value_name = "SEEDS", value_parser = seeds, allow_negative_numbers = true)]
    seed: Option<Seeds>,
    /// Run this many random seeds
    #[arg(long, value_name = "K", value_parser = num_seeds, conflicts_with = "seed")]
    num_seeds: Option<usize>,
    /// In the place of the config's
    #[arg(long, value_name = "E", value_parser = positive, allow_negative_numbers = true)]
    num_epochs: Option<usize>,
    /// What its directory's name starts with [default: s<seed>]
    #[arg(long, value_name = "NAME")]
    experiment_name: Option<String>,
    /// Where the directories of experiments go
    #[arg(long, value_name = "DIR", default_value = "checkpoints")]
    base_dir: PathBuf,
    /// Keep compiled code, in podrun's own directory or in DIR
    #[arg(long, value_name = "DIR", num_args = 0..=1, require_equals = true, default_missing_value = "auto")]
    cache: Option<String>,
    /// Do not validate; also -nv
    #[arg(long)]
    no_validation: bool,
    /// Let each instance write checkpoints [default: false]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true", value_parser = usage::truth)]
    ckpt_all_instances: Option<bool>,
    /// Log to Weights & Biases [default: true]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true", value_parser = usage::truth)]
    wandb: Option<bool>,
    /// Run the program as one process that sees no launcher, with --num-replicas
    #[arg(long, conflicts_with_all = ["num_instances", "hosts", "host_file", "partition", "engine", "transport", "threads_per_replica", "output_from"])]
    poprun_off: bool,
    /// Go on with an experiment: its directory, its name, or `last`
    #[arg(long, value_name = "EXPERIMENT")]
    resume: Option<String>,
    /// Run an experiment again from its start, and confirm its hash
    #[arg(long, value_name = "EXPERIMENT", conflicts_with = "resume")]
    replay: Option<String>,
    /// Show these instances' output, such as 0,2-3 [default: 0]
    #[arg(long, value_name = "INSTANCES", value_parser = crate::run::instance_list)]
    output_from: Option<crate::run::InstanceList>,
    /// Copy neither your key, the working directory nor the virtual environment to other hosts
    #[arg(long, help_heading = "Hosts")]
    no_setup: bool,
    /// Devices in all [default: 16]
    #[arg(long, visible_alias = "total-devices", value_name = "COUNT", value_parser = positive, allow_negative_numbers = true, help_heading = "Layout")]
    total_ipus: Option<usize>,
    /// Devices of each replica [default: 4 if the config's name has "pipeline", or else 1]
    #[arg(long, visible_alias = "devices-per-replica", value_name = "D", value_parser = positive, allow_negative_numbers = true, help_heading = "Layout")]
    ipus_per_replica: Option<usize>,
    /// Copies of the model, in the place of --total-ipus
    #[arg(short = 'r', long, value_name = "R", value_parser = positive, conflicts_with = "total_ipus", allow_negative_numbers = true, help_heading = "Layout")]
    num_replicas: Option<usize>,
    /// Processes [default: half the replicas, and at least 1]
    #[arg(short = 'n', long, value_name = "N", value_parser = positive, allow_negative_numbers = true, help_heading = "Layout")]
    num_instances: Option<usize>,
    /// [default: python3 train.py]. It gets train.py's flags, unless it has one of {config}, {seed},
    /// {num_epochs}, {checkpoint_dir}, {wandb}, {validation}, {ckpt_all_instances}, {num_replicas}, {name}
    #[arg(value_name = "PROGRAM", trailing_var_arg = true)]
    program: Vec<String>,
    #[command(flatten)]
    shared: Shared,
    #[command(flatten)]
    supervision: Supervision,
}

#[derive(Clone)]
struct Seeds(Vec<u64>);

fn seeds(text: &str) -> Result<Seeds, String> {
    let listed = podrun_layout::ranges::parse(text).into_iter().flatten().flatten();
    let seeds: Vec<_> = listed.take(MAX_SEEDS + 1).map(|seed| seed as u64).collect();
    let is_good = (1..=MAX_SEEDS).contains(&seeds.len())
        && seeds.iter().collect::<HashSet<_>>().len() == seeds.len();
    is_good
        .then_some(Seeds(seeds))
        .ok_or_else(|| format!("give 1 to {MAX_SEEDS} different whole numbers, such as 7 or 1,2,3"))
}

fn num_seeds(text: &str) -> Result<usize, String> {
    positive(text)
        .ok()
        .filter(|&count| count <= MAX_SEEDS)
        .ok_or_else(|| format!("give a number from 1 to {MAX_SEEDS}"))
}

pub fn experiment(typed: Given) -> Result<Outcome, Outcome> {
    let (given, earlier) = settle(typed)?;
    let plan = Plan::new(given.parse()?, given)?;
    let is_new = earlier.is_none();
    let mut experiment = earlier.map_or_else(|| plan.new_experiment(), Ok)?;
    let is_replay = plan.options.replay.is_some();
    if is_replay {
        check_replayable(&experiment)?;
    } else {
        plan.store_in(&mut experiment);
    }
    let is_due = |run: &Run| is_replay || !run.is_done();
    let directory =
        |run| if is_replay { experiment.replay_directory(run) } else { experiment.directory(run) };
    let due: Vec<_> = experiment
        .runs
        .iter()
        .enumerate()
        .filter(|(_, run)| is_due(run))
        .map(|(at, run)| (at, directory(run)))
        .collect();
    let lines = due
        .iter()
        .enumerate()
        .map(|(turn, (at, directory))| plan.line(experiment.runs[*at].seed, directory, turn == 0));
    let lines = lines.collect::<Result<Vec<_>, _>>()?;
    lines
        .iter()
        .take(usize::from(is_new))
        .try_for_each(|line| plan.options.shared.locate(&line.program))?;

    plan.tell(&plan.settings(&experiment))?;
    let (mut jobs, is_dry) = (Jobs::new()?, plan.options.shared.dry_run);
    let _lease = if is_dry { None } else { plan.options.shared.reserve(plan.layout.devices)? };
    if is_new && !is_dry {
        experiment.create()?;
    }
    for ((at, directory), line) in due.iter().zip(&lines) {
        plan.tell(&format!(
            "{:21}{}\n{:21}{}",
            "directory",
            directory.display(),
            "command",
            line.text()
        ))?;
        let shown = if plan.options.shared.json { Shown::OnStderr } else { Shown::AsUsual };
        let job = Job {
            line: line.clone(),
            shown,
            directory: Some(experiment.working_directory.clone()),
            ..Job::default()
        };
        match () {
            () if is_dry => {}
            () if is_replay => plan.replay(&experiment.runs[*at], directory, &mut jobs, job)?,
            () => train(&mut experiment, *at, &mut jobs, job)?,
        }
    }
    plan.sum_up(&experiment, &lines).map(|()| Outcome::default())
}

/// What is typed, over the file's settings, or over those of the experiment that it names.
fn settle(typed: Given) -> Result<(Given, Option<Experiment>), Outcome> {
    let command = Options::command();
    let given = typed.clone().with_file(&command)?;
    let Options { resume, replay, base_dir, .. } = given.parse()?;
    let of_replay = replay.is_some().then_some("num-epochs");
    let Some(wanted) = resume.or(replay) else { return Ok((given, None)) };
    if let Some(name) = FIXED.into_iter().chain(of_replay).find(|name| typed.has(name)) {
        return Err(refusal(format!(
            "an experiment keeps its {name}; leave that out, or start a new one"
        )));
    }
    let experiment = Experiment::find(&wanted, &base_dir)?;
    let mut stored = Given(experiment.settings.clone());
    if COUNTS[..2].iter().any(|name| typed.has(name)) {
        stored.0.retain(|name, _| !COUNTS.contains(&&**name));
    }
    Ok((typed.over(stored, &command), Some(experiment)))
}

fn check_replayable(experiment: &Experiment) -> Result<(), Outcome> {
    let why = match experiment.runs.iter().find(|run| !run.is_done() || run.weights.is_none()) {
        Some(run) if run.is_done() => {
            "its program printed no weights=<hex>, so there is no hash to confirm"
        }
        Some(_) => "it has not run to its end; --resume it first",
        None => return Ok(()),
    };
    Err(refusal(format!("cannot replay the experiment: {why}")))
}

fn train(
    experiment: &mut Experiment,
    at: usize,
    jobs: &mut Jobs<()>,
    job: Job,
) -> Result<(), Outcome> {
    let made = experiment.runs[at].make(jobs, job);
    if experiment.runs.iter().all(|run| run.jobs.is_empty()) {
        experiment.discard();
        return made;
    }
    experiment.save()?;
    made.map_err(|mut outcome| {
        let directory = experiment.directory(&experiment.runs[at]).display().to_string();
        outcome.details.push(format!(
            "podrun: to go on: podrun experiment --resume {}",
            shell_words::quote(&directory)
        ));
        outcome
    })
}

struct Plan {
    options: Options,
    given: Given,
    training: Training,
    layout: Layout,
}

impl Plan {
    fn new(options: Options, given: Given) -> Result<Self, Outcome> {
        let training = Training {
            program: options.program.clone(),
            name: options.experiment_name.clone(),
            config: options.config.clone(),
            has_own_seeds: options.seed.is_some() || options.num_seeds.is_some(),
            num_epochs: options.num_epochs,
            wandb: options.wandb,
            validation: options.no_validation.then_some(false),
            ckpt_all_instances: options.ckpt_all_instances,
            is_alone: options.poprun_off,
        };
        training.check().map_err(refusal)?;
        let wish = Wish {
            devices: options.total_ipus,
            devices_per_replica: options.ipus_per_replica,
            replicas: options.num_replicas,
            instances: options.num_instances.or(options.poprun_off.then_some(1)),
        };
        let layout = Layout::of(wish, training.config()).map_err(refusal)?;
        let Layout { replicas, devices_per_replica, instances, .. } = layout;
        let request = Request::new(InstanceCount::Exactly(instances));
        Request { replicas: Some(replicas), devices_per_replica, ..request }
            .check()
            .map_err(refusal)?;
        Ok(Self { options, given, training, layout })
    }

    fn new_experiment(&self) -> Result<Experiment, Outcome> {
        let mut seeds = self.options.seed.clone().map(|seeds| seeds.0).unwrap_or_default();
        while self.options.seed.is_none() && seeds.len() < self.options.num_seeds.unwrap_or(1) {
            let random = podrun_net::random_id().map_err(|error| Outcome::failure(1, error))?;
            seeds.extend(Some(1 + random % MOST_RANDOM_SEED).filter(|seed| !seeds.contains(seed)));
        }
        let parent = self.options.base_dir.join(format!("POD{}", self.layout.devices));
        Experiment::plan(self.training.name.clone(), &seeds, &parent)
    }

    fn store_in(&self, experiment: &mut Experiment) {
        // With more epochs, a seed that was done is not.
        if experiment.settings.get("num-epochs") != self.given.0.get("num-epochs") {
            experiment.runs.iter_mut().for_each(|run| run.result = None);
        }
        experiment.settings = self.given.0.clone();
        experiment.settings.retain(|name, _| !NOT_STORED.contains(&&**name));
    }

    fn cache(&self) -> Option<&str> {
        let cache = self.options.cache.as_deref()?;
        usage::truth(cache).map_or(Some(cache), |is_on| is_on.then_some("auto"))
    }

    fn line(&self, seed: u64, directory: &Path, sets_up: bool) -> Result<Line, Outcome> {
        let Layout { instances, replicas, devices_per_replica, .. } = self.layout;
        let mut own = vec![
            format!("--num-instances={instances}"),
            format!("--num-replicas={replicas}"),
            format!("--devices-per-replica={devices_per_replica}"),
        ];
        own.extend(self.cache().map(|cache| format!("--cache={cache}")));
        if self.options.output_from.is_none() {
            own.extend(["--output-from=0".into(), "--no-tags".into()]);
        }
        let has_others = self.options.shared.hosts()?.iter().any(|host| !is_here(host));
        if sets_up && has_others && !self.options.no_setup {
            let steps = ["copy-key", "sync"]
                .into_iter()
                .chain(Tree::of_environment().ok().map(|_| "sync-venv"));
            own.extend(steps.filter(|step| !self.given.has(step)).map(|step| format!("--{step}")));
        }
        let program = self.training.line(seed, replicas, directory);
        Ok(Line {
            is_alone: self.options.poprun_off,
            ..self.options.shared.line(&self.given, own, program)?
        })
    }

    fn settings(&self, experiment: &Experiment) -> String {
        let (training, layout) = (&self.training, self.layout);
        let on = |name, truth: bool| {
            training.takes(name).then(|| if truth { "on" } else { "off" }.to_owned())
        };
        let seeds: Vec<_> = experiment.runs.iter().map(|run| run.seed.to_string()).collect();
        let unused =
            if training.takes("seed") { "" } else { " (unused: the program's line has no {seed})" };
        let rows = [
            ("name", training.name.clone()),
            ("config", training.config().map(String::from)),
            ("seed", Some(seeds.join(",") + unused)),
            ("epochs", training.num_epochs.map(|epochs| epochs.to_string())),
            ("devices", Some(layout.devices.to_string())),
            ("devices per replica", Some(layout.devices_per_replica.to_string())),
            ("replicas", Some(layout.replicas.to_string())),
            ("instances", Some(layout.instances.to_string())),
            ("validation", on("validation", training.validation != Some(false))),
            ("Weights & Biases", on("wandb", training.wandb != Some(false))),
            ("cache", Some(self.cache().unwrap_or("off").into())),
        ];
        let row = |(name, value): (&str, Option<String>)| {
            Some(format!("{name:21}{}", value?.replace(char::is_control, "?")))
        };
        rows.into_iter().filter_map(row).collect::<Vec<_>>().join("\n")
    }

    fn tell(&self, text: &str) -> Result<(), Outcome> {
        if self.options.shared.json {
            speech::say(&format!("{text}\n"));
            return Ok(());
        }
        print(text)
    }

    fn replay(
        &self,
        run: &Run,
        directory: &Path,
        jobs: &mut Jobs<()>,
        job: Job,
    ) -> Result<(), Outcome> {
        let mut again = Run::default();
        std::fs::create_dir(directory).map_err(|error| {
            Outcome::failure(1, format!("cannot make {}: {error}", directory.display()))
        })?;
        again.make(jobs, job)?;
        run.confirm(&again, directory)?;
        // It holds nothing that the experiment does not.
        let _ = std::fs::remove_dir_all(directory);
        self.tell(&format!(
            "confirmed: seed {} gave weights={} again",
            run.seed,
            again.weights.unwrap_or_default()
        ))
    }

    fn sum_up(&self, experiment: &Experiment, lines: &[Line]) -> Result<(), Outcome> {
        let Options { shared, replay, .. } = &self.options;
        if shared.json {
            let run = |run| {
                let mut entry = json!(run);
                entry["directory"] = json!(experiment.directory(run).to_string_lossy());
                entry
            };
            let (runs, commands): (Vec<_>, Vec<_>) =
                (experiment.runs.iter().map(run).collect(), lines.iter().map(Line::text).collect());
            let (name, config, metrics) =
                (&experiment.name, self.training.config(), experiment.spreads());
            return print(&format!(
                "{:#}",
                json!({ "name": name, "config": config, "layout": self.layout, "commands": commands, "runs": runs, "metrics": metrics })
            ));
        }
        if shared.dry_run || replay.is_some() || (experiment.runs.len() == 1 && !lines.is_empty()) {
            return Ok(());
        }
        let of_run = |run: &Run| {
            [
                run.seed.to_string(),
                run.result.clone().unwrap_or_default(),
                run.weights.clone().unwrap_or_default(),
                run.jobs.join(" "),
            ]
        };
        print(&format!(
            "\n{}",
            table(["seed", "result", "weights", "jobs"], experiment.runs.iter().map(of_run))
        ))?;
        let rows = experiment.spreads().into_iter().map(|(name, all)| {
            let deviation = all.deviation.map_or("-".into(), rounded);
            [
                name.escape_debug().to_string(),
                rounded(all.mean),
                deviation,
                rounded(all.min),
                rounded(all.max),
            ]
        });
        print(&format!("\n{}", table(["metric", "mean", "std dev", "min", "max"], rows)))
    }
}
