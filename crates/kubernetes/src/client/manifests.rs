//! The objects of a job. Pure.
//!
//! The launcher's Job owns the hosts' Job, which owns the Service and the Secret. Each Job is
//! removed once it has finished, so nothing is left even if the client is gone.

use std::collections::BTreeMap;
use std::time::Duration;

use podrun_console::Error;
use podrun_protocol::pods::{PodOptions, PodSettings};
use serde_json::{Map, Value, json};

pub(crate) const JOB_LABEL: &str = "podrun/job";
pub(crate) const ROLE_LABEL: &str = "podrun/role";
/// The launcher's container.
pub(crate) const CONTAINER: &str = "podrun";
/// A detached job's finished launcher's pod holds its log and its record until they are fetched, or
/// for this long.
pub(crate) const UNCOLLECTED_TIME: Duration = Duration::from_secs(7 * 86_400);
const WORK_FOLDER: &str = "/podrun/work";
const STATE_FOLDER: &str = "/podrun/state";
/// After the time to save, the time that podrun needs to end the job.
const GRACE_MARGIN: Duration = Duration::from_secs(30);
/// How often Kubernetes replaces one pod. podrun ends a failing job long before.
const REPLACEMENTS: u32 = 1000;
/// Only these labels of the template are for the Jobs alone.
const KUEUE: &str = "kueue.x-k8s.io/";
/// What the launcher's pod takes from the template: where it may run, and as whom.
const FOR_LAUNCHER: [&str; 10] = [
    "automountServiceAccountToken",
    "dnsConfig",
    "hostUsers",
    "imagePullSecrets",
    "nodeSelector",
    "priorityClassName",
    "schedulerName",
    "securityContext",
    "serviceAccountName",
    "tolerations",
];
/// The kinds of volume whose files end with the pod.
const VANISHING: [&str; 7] =
    ["emptyDir", "ephemeral", "configMap", "secret", "projected", "downwardAPI", "image"];

pub(crate) struct Manifests {
    pub launcher: Value,
    pub hosts: Value,
    pub service: Value,
    /// It has no key yet.
    pub secret: Value,
}

pub(crate) fn launcher_name(job: &str) -> String {
    format!("{job}-launcher")
}

pub(crate) struct Plan<'a> {
    pub options: &'a PodOptions,
    pub settings: &'a PodSettings,
    /// The user's pod template, or null.
    pub template: Value,
    pub time_to_save: Duration,
    pub is_detached: bool,
}

impl Plan<'_> {
    pub fn manifests(&self) -> Result<Manifests, Error> {
        let (name, host_pod) = (&self.settings.name, self.host_pod()?);
        let launcher = json!({
            "backoffLimit": REPLACEMENTS,
            // The client lifts this once the pod runs. If it is gone before, nothing else would end it.
            "activeDeadlineSeconds": 2 * self.settings.start_timeout.as_secs(),
            "ttlSecondsAfterFinished": if self.is_detached { UNCOLLECTED_TIME.as_secs() } else { 0 },
            "template": self.launcher_pod(&host_pod),
        });
        let hosts = json!({
            "completionMode": "Indexed",
            "completions": self.options.num_hosts,
            "parallelism": self.options.num_hosts,
            // The pause before a replacement then grows with that host's losses, not with all hosts'.
            "backoffLimitPerIndex": REPLACEMENTS,
            // A pod succeeds only once the job is over. That also ends those that are still pending.
            "successPolicy": { "rules": [{ "succeededCount": 1 }] },
            "ttlSecondsAfterFinished": 0,
            "template": host_pod,
        });
        let metadata = json!({ "name": name, "labels": self.labels("host", false) });
        let service = json!({
            "clusterIP": "None",
            "publishNotReadyAddresses": true,
            "selector": { JOB_LABEL: name, ROLE_LABEL: "host" },
        });
        Ok(Manifests {
            launcher: self.job(&launcher_name(name), "launcher", &launcher),
            hosts: self.job(name, "host", &hosts),
            service: json!({ "apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": service }),
            secret: json!({ "apiVersion": "v1", "kind": "Secret", "metadata": metadata, "immutable": true }),
        })
    }

    fn job(&self, name: &str, role: &str, spec: &Value) -> Value {
        let metadata = json!({ "name": name, "labels": self.labels(role, true) });
        json!({ "apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec })
    }

    fn labels(&self, role: &str, is_of_job: bool) -> Value {
        let mut labels =
            self.template["metadata"]["labels"].as_object().cloned().unwrap_or_default();
        labels.retain(|name, _| is_of_job || !name.starts_with(KUEUE));
        labels.extend([
            (JOB_LABEL.into(), json!(self.settings.name)),
            (ROLE_LABEL.into(), json!(role)),
        ]);
        labels.into()
    }

    fn host_pod(&self) -> Result<Value, Error> {
        let PodOptions { image, gpus, millicores, memory_bytes, syncs, .. } = self.options;
        let mut spec = self.template["spec"].clone();
        let mut container = spec["containers"][0].clone();
        container["name"] = container["name"].as_str().unwrap_or(CONTAINER).into();
        let image = image.as_deref().or(container["image"].as_str());
        container["image"] = image
            .ok_or_else(|| {
                Error::usage("--engine kubernetes needs an image that has podrun; give --image")
            })?
            .into();
        let amounts = [
            ("nvidia.com/gpu", gpus.map(|count| count.to_string())),
            ("cpu", millicores.map(|count| format!("{count}m"))),
            ("memory", memory_bytes.map(|count| format!("{}Mi", count.div_ceil(1 << 20)))),
        ];
        for (name, amount) in amounts.into_iter().filter(|(_, amount)| amount.is_some()) {
            container["resources"]["requests"][name] = json!(amount);
            container["resources"]["limits"][name] = json!(amount);
        }
        if !mounts(&container).any(|(path, _)| path == "/dev/shm") {
            mount(
                &mut spec,
                &mut container,
                ("podrun-shm", "/dev/shm"),
                json!({ "emptyDir": { "medium": "Memory" } }),
            );
        }
        if *syncs {
            if !container["workingDir"].is_null() {
                return Err(Error::usage(
                    "--sync brings its own working directory; drop it, or the template's `workingDir`",
                ));
            }
            container["workingDir"] = WORK_FOLDER.into();
            mount(
                &mut spec,
                &mut container,
                ("podrun-work", WORK_FOLDER),
                json!({ "emptyDir": {} }),
            );
        }
        // Under `hostNetwork`, this keeps two jobs' pods off one node.
        push(
            &mut container["ports"],
            json!({ "name": "podrun", "containerPort": self.settings.port }),
        );
        spec["subdomain"] = json!(self.settings.name);
        Ok(self.pod("host", spec, container))
    }

    fn launcher_pod(&self, host_pod: &Value) -> Value {
        let (of_host, theirs) = (&host_pod["spec"], &host_pod["spec"]["containers"][0]);
        let mut spec = picked(of_host, &FOR_LAUNCHER);
        if !of_host["affinity"]["nodeAffinity"].is_null() {
            spec["affinity"] = picked(&of_host["affinity"], &["nodeAffinity"]);
        }
        let mut container = picked(theirs, &["image", "imagePullPolicy", "securityContext"]);
        container["name"] = CONTAINER.into();
        container["env"] = json!([{ "name": "PODRUN_HOME", "value": STATE_FOLDER }]);
        container["resources"] = json!({
            "requests": { "cpu": "100m", "memory": "256Mi" },
            "limits": { "cpu": "1", "memory": "1Gi" },
        });
        mount(&mut spec, &mut container, ("podrun-state", STATE_FOLDER), json!({ "emptyDir": {} }));
        self.pod("launcher", spec, container)
    }

    fn pod(&self, role: &str, mut spec: Value, mut container: Value) -> Value {
        container["command"] = json!(["podrun", "internal", format!("{role}-pod")]);
        container["terminationMessagePolicy"] = "FallbackToLogsOnError".into();
        let settings = json!(self.settings).to_string();
        push(&mut container["env"], json!({ "name": PodSettings::VARIABLE, "value": settings }));
        if !asks_for_gpus(&container) {
            // A CUDA image would otherwise see the GPUs that its node has given to other pods.
            let mut all = vec![json!({ "name": "NVIDIA_VISIBLE_DEVICES", "value": "void" })];
            all.extend(list(&container["env"]).cloned());
            container["env"] = all.into();
        }
        let secret = json!({ "secret": { "secretName": self.settings.name } });
        mount(&mut spec, &mut container, ("podrun-secret", PodSettings::SECRET_FOLDER), secret);
        let grace = self.template["spec"]["terminationGracePeriodSeconds"].as_u64().unwrap_or(0);
        spec["terminationGracePeriodSeconds"] =
            grace.max((self.time_to_save + GRACE_MARGIN).as_secs()).into();
        (spec["restartPolicy"], spec["containers"]) = ("Never".into(), json!([container]));
        let mut metadata = picked(&self.template["metadata"], &["annotations"]);
        metadata["labels"] = self.labels(role, false);
        json!({ "metadata": metadata, "spec": spec })
    }
}

impl Manifests {
    /// Returns each folder that is mounted in a host's pod, and whether its files outlast the pod.
    pub fn volumes(&self) -> BTreeMap<&str, bool> {
        let spec = &self.hosts["spec"]["template"]["spec"];
        let lasts = |name: &Value| {
            let volume = list(&spec["volumes"]).find(|volume| volume["name"] == *name);
            // A volume that names no kind is an `emptyDir`.
            let mut keys = volume.and_then(Value::as_object).into_iter().flat_map(Map::keys);
            keys.any(|key| key != "name" && !VANISHING.contains(&&**key))
        };
        mounts(&spec["containers"][0]).map(|(path, name)| (path, lasts(name))).collect()
    }
}

pub(crate) fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn push(all: &mut Value, item: Value) {
    *all = list(all).cloned().chain([item]).collect();
}

fn picked(from: &Value, keys: &[&str]) -> Value {
    let present = keys.iter().filter(|&&key| !from[key].is_null());
    present.map(|&key| (key.to_owned(), from[key].clone())).collect::<Map<_, _>>().into()
}

/// Returns each mount's path, and its volume's name.
fn mounts(container: &Value) -> impl Iterator<Item = (&str, &Value)> {
    list(&container["volumeMounts"])
        .filter_map(|one| Some((one["mountPath"].as_str()?.trim_end_matches('/'), &one["name"])))
}

fn mount(spec: &mut Value, container: &mut Value, (name, path): (&str, &str), mut volume: Value) {
    volume["name"] = name.into();
    push(&mut spec["volumes"], volume);
    push(&mut container["volumeMounts"], json!({ "name": name, "mountPath": path }));
}

/// Any extended resource may be a GPU, since a cluster can name it as it likes.
fn asks_for_gpus(container: &Value) -> bool {
    let mut names = container["resources"]["limits"].as_object().into_iter().flat_map(Map::keys);
    names.any(|name| name.contains('/')) || !container["resources"]["claims"].is_null()
}
