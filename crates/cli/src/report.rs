//! `podrun report`: one HTML file on sweeps and runs.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};

use clap::Args;
use podrun_console::Error;
use podrun_lab::experiment::{self, Experiment};
use podrun_lab::report::{HtmlReport, ReportRun};
use podrun_lab::sweep::SweepResults;

use crate::jobs;
use crate::stdout::print;

const TITLE: &str = "<title>podrun report</title>";

#[derive(Args)]
#[command(
    after_help = "Example: podrun report -o runs.html last checkpoints/POD2/s7_* sweep_*.json"
)]
pub struct Options {
    /// Jobs' names or `last`, experiments' names or directories, sweeps' JSON files, or folders with those
    #[arg(value_name = "SUBJECT", default_value = "last")]
    subjects: Vec<String>,
    /// The file to write [default: report.html]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Print the figures as JSON; a page is then written only with --output
    #[arg(long)]
    json: bool,
}

pub fn report(options: &Options) -> Result<(), Error> {
    let mut report = HtmlReport::default();
    options.subjects.iter().try_for_each(|subject| add(&mut report, subject))?;
    let usual = (!options.json).then(|| PathBuf::from("report.html"));
    if let Some(path) = options.output.clone().or(usual) {
        // A slip such as `-o sweep_*.json` must not overwrite a sweep.
        let is_html =
            |ending: &_| ["html", "htm"].iter().any(|one| OsStr::eq_ignore_ascii_case(ending, one));
        if path.is_file() && !path.extension().is_some_and(is_html) {
            let path = path.display();
            return Err(Error::usage(format!(
                "{path} exists, and is no page; end the name in .html"
            )));
        }
        let is_another = |page: Vec<u8>| !String::from_utf8_lossy(&page).contains(TITLE);
        if options.output.is_none() && fs::read(&path).is_ok_and(is_another) {
            return Err(Error::usage(
                "report.html exists, and podrun did not write it; name a file with --output",
            ));
        }
        fs::write(&path, report.to_html()).map_err(|error| {
            Error::new(format!("cannot write {}: {error}; choose another --output", path.display()))
        })?;
        if !options.json {
            return print(&path.display().to_string());
        }
    }
    print(&format!("{:#}", report.to_json()))
}

fn add(report: &mut HtmlReport, subject: &str) -> Result<(), Error> {
    let path = Path::new(subject);
    if Experiment::is_at(path) {
        return add_experiment(report, &Experiment::read(path)?);
    }
    if path.is_dir() {
        let (sweeps, experiments) = (sweeps_in(path), Experiment::all_in(path));
        if sweeps.is_empty() && experiments.is_empty() {
            return Err(Error::usage(format!(
                "{subject} has no experiment and no sweep; name a folder that has"
            )));
        }
        sweeps.iter().try_for_each(|file| add_sweep(report, file))?;
        return experiments.iter().try_for_each(|experiment| add_experiment(report, experiment));
    }
    if path.exists() || subject.contains('/') || subject.contains(".json") {
        return add_sweep(report, path);
    }
    match jobs::find(subject) {
        Ok(entry) => {
            let record = jobs::read(&entry)?;
            report.add_run(ReportRun::new(
                record.name.clone().unwrap_or(entry.id.clone()),
                record,
                &[entry],
            ))
        }
        Err(failure) => {
            let named = Experiment::find(subject, Path::new(experiment::DEFAULT_BASE));
            add_experiment(report, &named.map_err(|_| failure)?)?;
        }
    }
    Ok(())
}

fn add_sweep(report: &mut HtmlReport, file: &Path) -> Result<(), Error> {
    let is_table = file.extension().is_some_and(|ending| ending == "csv");
    let file = if is_table { &file.with_extension("json") } else { file };
    let results = SweepResults::read(file).map_err(|error| {
        Error::usage(format!(
            "cannot read the sweep in {}: {error}; name its .json or .jsonl file",
            file.display()
        ))
    })?;
    let name = file.with_extension("").display().to_string();
    report.sweeps.insert(name.trim_start_matches("./").into(), results);
    Ok(())
}

fn sweeps_in(folder: &Path) -> Vec<PathBuf> {
    let files = fs::read_dir(folder).into_iter().flatten().flatten();
    let is_journal = |name: &str| name.starts_with("sweep_") && name.ends_with(".jsonl");
    let journals = files.filter(|file| file.file_name().to_str().is_some_and(is_journal));
    let mut found: Vec<_> = journals.map(|file| file.path()).collect();
    found.sort();
    found
}

fn add_experiment(report: &mut HtmlReport, experiment: &Experiment) -> Result<(), Error> {
    let prefix = experiment.name.as_ref().map(|name| format!("{name}, ")).unwrap_or_default();
    for run in &experiment.runs {
        let store = experiment::records(&experiment.directory(run));
        let entries: Vec<_> = run.jobs.iter().map(|id| store.entry(id)).collect();
        if let Some(last) = entries.last() {
            let name = format!("{prefix}seed {}", run.seed);
            report.add_run(ReportRun::new(name, jobs::read(last)?, &entries));
        }
    }
    Ok(())
}
