//! A job's objects in the cluster: makes them, reads them, and deletes them.

use std::thread;
use std::time::{Duration, Instant};

use podrun_console::Error;
use podrun_protocol::pods::{PodOptions, PodQuestion, host_name};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::kubectl::Kubectl;
use super::manifests::{JOB_LABEL, Manifests, ROLE_LABEL, launcher_name};
use super::obstacles::{self, Obstacle};

const POLL: Duration = Duration::from_millis(200);
/// The kubelet reports a container's end within this time.
const DEATH_TIMEOUT: Duration = Duration::from_secs(6);
/// Pods that have nothing to do are gone within this time, unless their node is lost.
const DELETION_TIMEOUT: Duration = Duration::from_secs(10);
const INDEX: &str = "batch.kubernetes.io/job-completion-index";

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Objects {
    pub kubectl: Kubectl,
    pub options: PodOptions,
    /// The user's `--wait`.
    pub wait: Option<Duration>,
}

/// Whose pod is meant.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    Launcher,
    Host(usize),
}

/// The Jobs and the pods at one time.
pub(crate) struct Snapshot(Vec<Value>);

impl Snapshot {
    fn of_kind(&self, kind: &str, role: Role) -> impl Iterator<Item = &Value> {
        let label = if role == Role::Launcher { "launcher" } else { "host" };
        self.0.iter().filter(move |one| {
            one["kind"] == kind && one["metadata"]["labels"][ROLE_LABEL] == label
        })
    }

    /// Returns null if it is gone.
    pub fn job(&self, role: Role) -> &Value {
        self.of_kind("Job", role).next().unwrap_or(&Value::Null)
    }

    /// Returns the role's pods, from the newest.
    pub fn pods(&self, role: Role) -> Vec<&Value> {
        let index =
            if let Role::Host(index) = role { json!(index.to_string()) } else { Value::Null };
        let mut pods: Vec<_> = self
            .of_kind("Pod", role)
            .filter(|pod| pod["metadata"]["annotations"][INDEX] == index)
            .collect();
        pods.sort_by_key(|pod| {
            (pod["metadata"]["creationTimestamp"].as_str(), !obstacles::is_deleted(pod))
        });
        pods.into_iter().rev().collect()
    }

    /// An old pod that still runs holds the job, until it has saved.
    pub fn launcher(&self) -> Option<&str> {
        let pods = self.pods(Role::Launcher).into_iter().filter(|pod| obstacles::is_running(pod));
        // One on a lost node seems to run for ever, and never answers.
        pods.min_by_key(|pod| obstacles::is_deleted(pod)).and_then(name)
    }

    /// Returns `None` if the role's pod runs. Also returns the object whose events would say more.
    pub fn obstacle(&self, role: Role, events: &[Value]) -> Option<(Obstacle, &Value)> {
        match self.pods(role).first() {
            Some(pod) if !self.job(role).is_null() => Some((obstacles::of_pod(pod, events)?, pod)),
            _ => Some((obstacles::of_job(self.job(role), events), self.job(role))),
        }
    }
}

pub(crate) fn name(object: &Value) -> Option<&str> {
    object["metadata"]["name"].as_str()
}

impl Objects {
    pub fn subject(&self, role: Role) -> String {
        match role {
            Role::Launcher => "the launcher's pod".into(),
            Role::Host(index) => {
                format!("the pod of host {}", host_name(&self.options.name, index))
            }
        }
    }

    /// Each is made with its owner's id, so that none can outlive that.
    pub fn create(
        &self,
        Manifests { launcher, hosts, service, mut secret }: Manifests,
    ) -> Result<(), Error> {
        let key: [u8; 32] = podrun_net::random_bytes().map_err(Error::new)?;
        secret["stringData"] = json!({ "key": key.map(|byte| format!("{byte:02x}")).concat() });
        let mut owner = Value::Null;
        for (what, mut items) in [
            ("the launcher's Job", vec![launcher]),
            ("the hosts' Job", vec![hosts]),
            ("the job's Service and Secret", vec![secret, service]),
        ] {
            items.iter_mut().for_each(|item| item["metadata"]["ownerReferences"] = owner.clone());
            let list = json!({ "apiVersion": "v1", "kind": "List", "items": items });
            let made = self.kubectl.json(&format!("create {what}"), &["create"], Some(&list));
            let made = made.map_err(|error| self.blame_template(error))?;
            let of = &made.first().unwrap_or(&Value::Null)["metadata"];
            owner = json!([{ "apiVersion": "batch/v1", "kind": "Job", "name": of["name"], "uid": of["uid"] }]);
        }
        Ok(())
    }

    /// What podrun itself writes has the right fields and types.
    fn blame_template(&self, mut error: Error) -> Error {
        let is_malformed = ["error validating", "unknown field", "cannot unmarshal"]
            .map(|it| error.cause.contains(it));
        if let Some(path) = self.options.template.as_ref().filter(|_| is_malformed.contains(&true))
        {
            let said = error.cause.split("; if you choose to ignore").next().unwrap_or_default();
            error.cause = format!("{said}; correct that in the pod template {path:?}");
        }
        error
    }

    fn patch(&self, purpose: &str, job: &str, spec: &Value) -> Result<(), Error> {
        let patch = format!("--patch={}", json!({ "spec": spec }));
        self.kubectl.run(purpose, &["patch", "job", job, "--type=merge", &patch], &[]).map(drop)
    }

    pub fn lift_deadline(&self) -> Result<(), Error> {
        let job = launcher_name(&self.options.name);
        self.patch("change the launcher's Job", &job, &json!({ "activeDeadlineSeconds": null }))
    }

    pub fn scale(&self, num_hosts: usize) -> Result<(), Error> {
        let spec = json!({ "completions": num_hosts, "parallelism": num_hosts });
        self.patch("change the number of pods", &self.options.name, &spec)
    }

    pub fn look(&self) -> Result<Snapshot, Error> {
        let selector = format!("--selector={JOB_LABEL}={}", self.options.name);
        self.kubectl
            .json("list the job's pods", &["get", "jobs,pods", &selector], None)
            .map(Snapshot)
    }

    /// Like [`Snapshot::obstacle`], with the help of events.
    pub fn obstacle(&self, snapshot: &Snapshot, role: Role) -> Option<Obstacle> {
        let uid = snapshot.obstacle(role, &[])?.1["metadata"]["uid"].as_str();
        let selector = uid.map(|uid| format!("--field-selector=involvedObject.uid={uid}"));
        let events = selector
            .and_then(|it| self.kubectl.json("list events", &["get", "events", &it], None).ok());
        Some(snapshot.obstacle(role, &events.unwrap_or_default())?.0)
    }

    pub fn answer(&self, question: &PodQuestion) -> Option<Error> {
        let (role, start) = (Role::Host(question.index), Instant::now());
        let subject = self.subject(role);
        while start.elapsed() < DEATH_TIMEOUT {
            let snapshot = self.look().ok()?;
            if !question.was_connected {
                return Some(self.obstacle(&snapshot, role)?.error(&subject));
            } else if let Some(error) =
                obstacles::death(&subject, snapshot.pods(role).first().copied())
            {
                return Some(error);
            }
            thread::sleep(POLL);
        }
        None
    }

    /// Returns at once. The pods get SIGTERM, upon which the job saves.
    pub fn delete(&self) -> Result<(), Error> {
        let name = &self.options.name;
        let all = [
            format!("job/{}", launcher_name(name)),
            format!("job/{name}"),
            format!("service/{name}"),
            format!("secret/{name}"),
        ];
        let arguments: Vec<_> = ["delete", "--ignore-not-found", "--wait=false"]
            .into_iter()
            .chain(all.iter().map(String::as_str))
            .collect();
        self.kubectl.run("delete the job's objects", &arguments, &[]).map(drop)
    }

    /// Also waits for the pods to go, so that a next job finds their room free.
    pub fn remove(&self) -> Result<(), Error> {
        self.delete()?;
        let start = Instant::now();
        while start.elapsed() < DELETION_TIMEOUT && self.look().is_ok_and(|it| !it.0.is_empty()) {
            thread::sleep(POLL);
        }
        Ok(())
    }
}
