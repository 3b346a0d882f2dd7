//! `podrun report`: one HTML file on sweeps and runs.

use std::fs;
use std::path::{Path, PathBuf};

use clap::Args;
use podrun_lab::experiment::Experiment;
use podrun_lab::report::{Report, Run};
use podrun_lab::sweep::Results;
use podrun_launch::Outcome;

use crate::jobs;
use crate::stdout::print;
use crate::usage::refusal;

#[derive(Args)]
#[command(
    after_help = "Example: podrun report -o runs.html last checkpoints/POD2/s7_* sweep_*.json"
)]
pub struct Options {
    /// Jobs' names or `last`, experiments' directories, sweeps' JSON files, or folders with those
    #[arg(value_name = "SUBJECT", default_value = "last")]
    subjects: Vec<String>,
    /// The file to write [default: report.html]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Print the figures as JSON; a page is then written only with --output
    #[arg(long)]
    json: bool,
}

pub fn report(options: &Options) -> Result<(), Outcome> {
    let mut report = Report::default();
    options.subjects.iter().try_for_each(|subject| add(&mut report, subject))?;
    let usual = (!options.json).then(|| PathBuf::from("report.html"));
    if let Some(path) = options.output.clone().or(usual) {
        // A slip such as `-o sweep_*.json` must not cost a sweep.
        if path.is_file()
            && path.extension().is_none_or(|ending| {
                !["html", "htm"].iter().any(|one| ending.eq_ignore_ascii_case(one))
            })
        {
            return Err(refusal(format!(
                "{} exists, and is no page; end the name in .html",
                path.display()
            )));
        }
        fs::write(&path, report.to_html()).map_err(|error| {
            Outcome::failure(
                1,
                format!("cannot write {}: {error}; choose another --output", path.display()),
            )
        })?;
        if !options.json {
            return print(&path.display().to_string());
        }
    }
    print(&format!("{:#}", report.to_json()))
}

fn add(report: &mut Report, subject: &str) -> Result<(), Outcome> {
    let path = Path::new(subject);
    if Experiment::is_at(path) {
        return add_experiment(report, &Experiment::read(path)?);
    }
    if !path.exists() && !subject.contains(['/', '.']) {
        let entry = jobs::find(subject)?;
        report.add_run(Run::new(entry.id.clone(), jobs::read(&entry)?, &[entry]));
        return Ok(());
    }
    let files = if path.is_dir() { sweeps_in(path) } else { vec![path.into()] };
    if files.is_empty() {
        return Err(refusal(format!(
            "{subject} has no experiment.json and no sweep; name one that has"
        )));
    }
    for file in files {
        let unreadable = |error| {
            refusal(format!(
                "cannot read the sweep in {}: {error}; name its .json or .jsonl file",
                file.display()
            ))
        };
        report.sweeps.push(Results::read(&file).map_err(unreadable)?);
    }
    Ok(())
}

fn sweeps_in(folder: &Path) -> Vec<PathBuf> {
    let files = fs::read_dir(folder).into_iter().flatten().flatten();
    let is_journal = |name: &str| name.starts_with("sweep_") && name.ends_with(".jsonl");
    let mut found: Vec<_> = files
        .filter(|file| file.file_name().to_str().is_some_and(is_journal))
        .map(|file| file.path())
        .collect();
    found.sort();
    found
}

fn add_experiment(report: &mut Report, experiment: &Experiment) -> Result<(), Outcome> {
    let (store, prefix) = (
        jobs::store()?,
        experiment.name.as_ref().map(|name| format!("{name}, ")).unwrap_or_default(),
    );
    for run in &experiment.runs {
        let entries: Vec<_> = run.jobs.iter().map(|id| store.entry(id)).collect();
        if let Some(last) = entries.last() {
            report.add_run(Run::new(
                format!("{prefix}seed {}", run.seed),
                jobs::read(last)?,
                &entries,
            ));
        }
    }
    Ok(())
}
