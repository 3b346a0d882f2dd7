//! Starts a watchdog on each node of a Slurm allocation, with `srun`.
//!
//! `srun` merges its tasks' output, and does not encrypt it. So the watchdogs connect back. Slurm
//! carries their key in the environment, as it does the user's own secrets.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::OsString;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, io};

use podrun_console::Error;
use podrun_layout::hosts::ListedHost;
use podrun_layout::variables::text;
use podrun_net::PortRange;
use podrun_process::child::{self, CapturedOutput};
use podrun_protocol::handshake::{Callback, Login};

use super::callback::CallbackListener;
use super::interface::{AgentTarget, Allocation, Engine, KnownHosts, LostHost};
use super::slurm_allocation::{self, SCHEDULER};
use super::slurm_job::{self, Grant};

/// `srun` ends by itself once its tasks have, and marks its step as cancelled if it is killed.
const SRUN_EXIT_TIMEOUT: Duration = Duration::from_secs(2);
const SRUN_OPTIONS: &str = "--overlap --whole --cpu-bind=none --mpi=none --ntasks-per-node=1 \
                            --kill-on-bad-exit=0 --no-kill --wait=0 --export=ALL --input=none";
/// `srun` gets only these of Slurm's variables. It would take the others for options, and they
/// describe the instances, not the watchdogs.
const FOR_SRUN: &str = "SLURM_JOB_ID SLURM_JOB_NAME SLURM_CONF SLURM_CONF_SERVER \
                        SLURM_CLUSTER_NAME SLURM_WORKING_CLUSTER SLURM_JWT";

#[derive(Default)]
pub(super) struct Slurm {
    listener: Option<CallbackListener>,
    steps: Vec<JobStep>,
}

/// One call of `srun`.
struct JobStep {
    hosts: HashSet<usize>,
    srun: Child,
    output: CapturedOutput,
}

impl Engine for Slurm {
    fn name(&self) -> &'static str {
        "slurm"
    }

    fn method(&self) -> &'static str {
        "by srun"
    }

    fn allocation(&self) -> Result<Option<Allocation>, String> {
        slurm_allocation::find()
    }

    /// A step of one task stays within the cores and GPUs that Slurm has given it.
    fn is_default(&self, hosts: &KnownHosts<'_>) -> bool {
        hosts
            .allocation_of(SCHEDULER)
            .is_some_and(|ours| !ours.is_lone_task || hosts.listed.is_some())
    }

    fn choose_hosts(&self, hosts: &KnownHosts<'_>) -> Result<Vec<ListedHost>, String> {
        let fix = "--engine slurm needs an allocation; run podrun inside sbatch or salloc";
        let Allocation { nodes, job_id, .. } = hosts.allocation_of(SCHEDULER).ok_or(fix)?;
        let list = hosts.listed.unwrap_or(nodes);
        let ours: HashSet<_> = nodes.iter().map(|node| &node.name).collect();
        list.iter().find(|host| !ours.contains(&host.name)).map_or(Ok(list.into()), |host| {
            let fix = "name its nodes, or give `--engine ssh`";
            Err(format!("host {} is no node of Slurm's job {job_id}; {fix}", host.name))
        })
    }

    fn uses_scheduler(&self) -> bool {
        true
    }

    /// Slurm carries the other variables, and sets those of the node.
    fn add_variables(&self, login: &mut Login) {
        login.defaults.extend(withheld_variables());
    }

    /// A step asks for the same GPUs on all its nodes, so there is one for each kind of grant. A
    /// node that was lost gets a step of its own, since a dead node fails its whole step.
    fn start(&mut self, targets: Vec<AgentTarget>, ports: Option<PortRange>) -> io::Result<()> {
        let job_id = text("SLURM_JOB_ID").unwrap_or_default();
        let grants = slurm_job::grants(&job_id).ok_or_else(|| {
            let fix = "if that job has ended, unset SLURM_JOB_ID, or give `--engine local`";
            io::Error::other(format!("`scontrol show job {job_id}` gives no answer; {fix}"))
        })?;
        let mut steps = BTreeMap::<_, Vec<_>>::new();
        for AgentTarget { name, was_lost, events } in &targets {
            let step = (was_lost.then_some(events.host), grants.get(name));
            steps.entry(step).or_default().push((events.host, name.clone()));
        }
        let fix = "run podrun inside sbatch";
        let listener =
            self.listener.insert(CallbackListener::open(targets, ports, "SLURMD_NODENAME", fix)?);
        for nodes in steps.into_values() {
            self.steps.push(JobStep::start(nodes, &grants, &listener.value)?);
        }
        Ok(())
    }

    /// Slurm may warn a job by SIGTERM to all processes of its steps. If we are in one, our `srun`
    /// would pass that on as SIGKILL. It cannot ignore it, and its step runs on without it.
    fn on_all_connected(&mut self) {
        self.listener = None;
        if text("SLURM_STEP_NUM_TASKS").is_some() {
            self.steps.iter_mut().for_each(|step| _ = child::kill(&mut step.srun));
        }
    }

    fn has_failed_to_start(&mut self, host: usize) -> bool {
        child::wait(&mut self.step_of(host).srun, Duration::ZERO).is_some()
    }

    fn explain(&mut self, lost: &LostHost<'_>) -> Error {
        let output = &self.step_of(lost.host).output;
        let why = match output.lines().iter().any(|line| line.contains("execve")) {
            true => "srun does not find podrun; give it the same path on all nodes",
            false => "srun has not started podrun; see its output above, and `scontrol show job`",
        };
        Error { details: output.quoted("srun"), ..lost.error(why.into(), None) }
    }
}

impl Slurm {
    fn step_of(&mut self, host: usize) -> &mut JobStep {
        self.steps.iter_mut().find(|step| step.hosts.contains(&host)).expect("it was started")
    }
}

impl Drop for Slurm {
    fn drop(&mut self) {
        self.listener = None;
        let start = Instant::now();
        for JobStep { srun, .. } in &mut self.steps {
            child::wait(srun, SRUN_EXIT_TIMEOUT.saturating_sub(start.elapsed()));
            child::kill(srun);
        }
    }
}

impl JobStep {
    fn start(
        nodes: Vec<(usize, String)>,
        grants: &HashMap<String, Grant>,
        callback: &str,
    ) -> io::Result<Self> {
        let (hosts, names): (HashSet<_>, Vec<_>) = nodes.into_iter().unzip();
        let (count, output) = (names.len().to_string(), CapturedOutput::new()?);
        let mut command = Command::new("srun");
        command.args(SRUN_OPTIONS.split(' '));
        command.args(["--nodes", &count, "--ntasks", &count, "--nodelist", &names.join(",")]);
        if let Some(grant) = grants.get(&names[0]) {
            ask_for(&mut command, grant, &names, grants);
        }
        command.arg(env::current_exe()?).args(["internal", "watchdog-callback"]);
        withheld_variables().for_each(|(name, _)| _ = command.env_remove(name));
        command.env(Callback::VARIABLE, callback);
        command.stdin(Stdio::null()).stdout(output.writer()?).stderr(output.writer()?);
        // `srun` gets no signal at our death, since it would kill watchdogs that are cleaning up.
        let srun = child::spawn(command, None)
            .map_err(|error| io::Error::other(format!("cannot run srun: {error}")))?;
        Ok(Self { hosts, srun, output })
    }
}

/// Makes `srun` ask for `grant`, which each of `nodes` has.
fn ask_for(srun: &mut Command, grant: &Grant, nodes: &[String], all: &HashMap<String, Grant>) {
    if let Some((job_id, number)) = &grant.component {
        srun.env("SLURM_JOB_ID", job_id).arg(format!("--het-group={number}"));
    }
    if !grant.resources.is_empty() {
        srun.arg(format!("--gres={}", grant.resources));
        // Slurm 22.05 refuses the step if other nodes have less, even if it does not name them.
        let others = all
            .iter()
            .filter(|(name, its)| its.component == grant.component && !nodes.contains(name));
        let others: Vec<_> = others.map(|(name, _)| name.as_str()).collect();
        srun.args((!others.is_empty()).then(|| format!("--exclude={}", others.join(","))));
    }
}

fn withheld_variables() -> impl Iterator<Item = (OsString, OsString)> {
    env::vars_os().filter(|(name, _)| {
        let name = name.to_string_lossy();
        (name.starts_with("SLURM_") || name.starts_with("SRUN_"))
            && FOR_SRUN.split(' ').all(|kept| kept != name)
    })
}
