//! From the user's command to a job whose pods run.

use std::env;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::Path;
use std::time::Duration;

use podrun_console::{self as console, Error};
use podrun_launcher::doctor::Check;
use podrun_launcher::{Hosts, JobSpec, Limits, Resources, stopped_by};
use podrun_layout::variables;
use podrun_process::readable;
use podrun_process::signals::{self, SUSPENDING, Signals};
use podrun_protocol::pods::{PodOptions, PodSettings};
use serde_json::{Value, json};

use super::following::{Follower, OnDetach, Parting};
use super::guard::Guard;
use super::kubectl::Kubectl;
use super::manifests::{Manifests, Plan};
use super::mirror::Mirror;
use super::objects::{Objects, Role};
use super::waiting::{self, Wait};
use super::{archive, rights, template};
use crate::messages::{Bundle, CLIENT_TIMEOUT, JobOrder, Order, Outcome};

/// Each host's pod listens here, unless `--ports` says otherwise.
const PORT: u16 = 29490;

fn options(hosts: &Hosts) -> &PodOptions {
    hosts.settings().pods.as_ref().expect("the hosts are pods")
}

fn wait_of(resources: &Resources) -> Option<Duration> {
    Some(resources.access.max_wait).filter(|time| !time.is_zero())
}

fn plan(
    hosts: &Hosts,
    limits: &Limits,
    wait: Option<Duration>,
    is_detached: bool,
) -> Result<Manifests, Error> {
    let options = options(hosts);
    let settings = &PodSettings {
        name: options.name.clone(),
        port: hosts.settings().ports.map_or(PORT, |range| range.first()),
        num_hosts: options.num_hosts,
        start_timeout: waiting::start_timeout(wait),
    };
    let template = options.template.as_ref().map(|path| template::read(Path::new(path)));
    let template = template.transpose()?.unwrap_or_default();
    Plan { options, settings, template, time_to_save: limits.time_to_save(), is_detached }
        .manifests()
}

/// Returns what [`launch`] would create, as YAML or as JSON. It asks no cluster.
pub fn manifests(resources: &Resources, limits: &Limits, as_json: bool) -> Result<String, Error> {
    podrun_launcher::assumed_layout(resources).transpose()?;
    let Manifests { launcher, hosts, service, secret } =
        plan(&resources.hosts, limits, wait_of(resources), false)?;
    let mut items = [launcher, hosts, service, secret];
    if let Some(namespace) = &options(&resources.hosts).namespace {
        items.iter_mut().for_each(|item| item["metadata"]["namespace"] = json!(namespace));
    }
    if as_json {
        return Ok(format!("{:#}", json!({ "apiVersion": "v1", "kind": "List", "items": items })));
    }
    let as_yaml = |item: &Value| {
        let text = Kubectl::convert("write YAML", item.to_string().as_bytes(), "yaml")?;
        Ok(String::from_utf8_lossy(&text).trim_end().to_owned())
    };
    Ok(items.iter().map(as_yaml).collect::<Result<Vec<_>, Error>>()?.join("\n---\n"))
}

/// Runs the job to its end. It takes over this process's signals, so call it before any thread
/// starts.
pub fn launch(spec: JobSpec) -> Result<(), Error> {
    podrun_log::is_requested().map_err(Error::usage)?;
    if let Some(layout) = podrun_launcher::assumed_layout(&spec.resources).transpose()? {
        (spec.check_layout)(&layout)?;
    }
    let (wait, JobSpec { name, program, resources, output, limits, warnings, is_detached, .. }) =
        (wait_of(&spec.resources), spec);
    let Resources { request, hosts, uses_gpus, .. } = resources;
    if is_detached {
        rustix::process::setsid().map_err(Error::new)?;
    }
    let manifests = plan(&hosts, &limits, wait, is_detached)?;
    let job = Some(JobOrder { name, program, request, uses_gpus, output, limits, warnings });
    let ended = run(Order { job, hosts, variables: Vec::new(), is_detached }, manifests, wait);
    ended.map(drop).map_err(|mut error| {
        if error.code == 127 && error.cause.ends_with("and PATH") {
            error.cause += " in the image";
        }
        error
    })
}

/// Runs the checks of `podrun doctor` on pods of their own.
pub fn examine(hosts: Hosts) -> Result<Vec<Check>, Error> {
    let manifests = plan(&hosts, &Limits::default(), None, false)?;
    run(Order { job: None, hosts, variables: Vec::new(), is_detached: false }, manifests, None)
        .or_else(|error| {
            let is_finding = error.code == 1 && !error.cause.is_empty();
            is_finding.then(|| vec![Check::failed(None, "pods", &error.cause)]).ok_or(error)
        })
}

fn run(mut order: Order, manifests: Manifests, wait: Option<Duration>) -> Outcome {
    let is_passed = |name: &str| {
        (name.starts_with("PODRUN_") && !["PODRUN_HOME", PodSettings::VARIABLE].contains(&name))
            || name == "PYTHONHASHSEED"
    };
    order.variables.extend(env::vars_os().filter(|(name, _)| is_passed(&name.to_string_lossy())));
    order
        .variables
        .push((variables::VOLUMES.into(), json!(manifests.volumes()).to_string().into()));
    let options = options(&order.hosts).clone();
    let files = if options.syncs { archive::of_working_directory()? } else { Vec::new() };
    let objects = Objects { kubectl: Kubectl::of_user(&options)?, options, wait };
    rights::check(&objects.kubectl)?;

    let cannot_start = |error: io::Error| Error::new(format!("cannot start the job: {error}"));
    let signals = Signals::capture(&SUSPENDING).map_err(cannot_start)?;
    let guard = Guard::start(&objects).map_err(cannot_start)?;
    let prepared = objects.create(manifests).and_then(|()| await_pods(&objects, &order, &signals));
    let prepared = prepared.and_then(|are_all_running| {
        objects.lift_deadline()?;
        Ok((are_all_running, open_record(&order, &objects)?))
    });
    let (are_all_running, mirror) = prepared.inspect_err(|_| {
        if objects.remove().is_ok() {
            guard.dismiss();
        }
    })?;
    let (is_detached, for_detach) = (order.is_detached, guard.clone());
    let on_detach: OnDetach = Box::new(move |id| {
        for_detach.dismiss();
        let _ = writeln!(io::stdout(), "{id}").and_then(|()| podrun_launcher::close_streams());
    });
    let (bundle, on_detach) = (Some(Bundle { order, files }), is_detached.then_some(on_detach));
    let follower = Follower {
        objects,
        mirror,
        bundle,
        on_detach,
        is_detached,
        detaches_early: !are_all_running,
    };
    match follower.run(&signals).map_err(cannot_start)? {
        Parting::Ended(outcome) => {
            guard.dismiss();
            outcome
        }
        Parting::Left(error) => Err(error),
    }
}

fn open_record(order: &Order, objects: &Objects) -> Result<Option<Mirror>, Error> {
    match order.job.as_ref().map(|job| Mirror::create(job, objects.clone())).transpose() {
        Err(error) if order.is_detached => Err(Error::new(format!(
            "a detached job needs a run record, and {error}; set PODRUN_HOME"
        ))),
        other => Ok(other
            .inspect_err(|error| console::warn(format!("cannot keep the run record: {error}")))
            .ok()
            .flatten()),
    }
}

/// Returns whether all pods run. If not, the launcher's does, and may wait for the others itself.
fn await_pods(objects: &Objects, order: &Order, signals: &Signals) -> Result<bool, Error> {
    let hosts = (0..objects.options.num_hosts).map(Role::Host);
    let (roles, mut wait) =
        (Vec::from_iter(hosts.clone().chain([Role::Launcher])), Wait::new(objects));
    loop {
        if let Some(snapshot) = wait.look(CLIENT_TIMEOUT)? {
            let runs = |role: &Role| snapshot.obstacle(*role, &[]).is_none();
            let least = order.hosts.settings().min_hosts.unwrap_or(usize::MAX);
            match wait.are_running(&snapshot, &roles) {
                Ok(true) => return Ok(true),
                Err(_) if runs(&Role::Launcher) && hosts.clone().filter(runs).count() >= least => {
                    return Ok(true);
                }
                Err(error) => return Err(error),
                // Whoever gives both options means to close the laptop while the job is queued.
                // The launcher keeps only to its start timeout, so a shorter wait stays with us.
                Ok(false)
                    if order.is_detached
                        && objects.wait == Some(waiting::start_timeout(objects.wait))
                        && wait.is_notable()
                        && runs(&Role::Launcher) =>
                {
                    return Ok(false);
                }
                Ok(false) => {}
            }
        }
        if readable([signals.as_fd()], Some(wait.pause())).map_err(Error::new)? == [true] {
            match signals.next().map_err(Error::new)?.0 {
                signal if SUSPENDING.contains(&signal) => signals::suspend(),
                signal => return Err(stopped_by(signal)),
            }
        }
    }
}
