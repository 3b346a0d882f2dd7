//! Says why a pod does not run, from what Kubernetes reports of it, of its Job, and in events. Pure.

use podrun_console::{Error, FailureKind};
use serde_json::Value;

use super::manifests::list;

/// How likely waiting is to help, from the most to the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Prospect {
    /// Kubernetes is at work on it.
    Slow,
    /// Something must change first, such as another job's end.
    Blocked,
    Hopeless,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Obstacle {
    pub prospect: Prospect,
    /// It completes "the pod of host a".
    pub what: String,
    pub fix: &'static str,
}

const WAIT: &str = "give --wait to wait longer";
const SEE_EVENTS: &str = "see `kubectl get events`";
/// A registry that says one of these will say it again.
const REFUSALS: [&str; 6] =
    ["not found", "notfound", "manifest unknown", "denied", "unauthorized", "403 forbidden"];

impl Obstacle {
    fn new(prospect: Prospect, what: impl Into<String>, fix: &'static str) -> Self {
        Self { prospect, what: what.into(), fix }
    }

    pub fn error(&self, subject: &str) -> Error {
        Error::new(format!("{subject} {}; {}", self.what, self.fix))
    }
}

/// Returns a value's text as one line. A semicolon would pass for the start of our fix.
fn text(value: &Value) -> String {
    let words: Vec<_> = value.as_str().unwrap_or_default().split_whitespace().collect();
    words.join(" ").replace(char::is_control, " ").replace("; ", ", ").trim_end_matches('.').into()
}

fn condition<'a>(object: &'a Value, kind: &str, status: &str) -> Option<&'a Value> {
    list(&object["status"]["conditions"]).find(|one| one["type"] == kind && one["status"] == status)
}

/// Returns the message of the newest of `events` that has one of `reasons`.
fn said(events: &[Value], reasons: &[&str]) -> Option<String> {
    let fitting =
        events.iter().filter(|event| reasons.iter().any(|&reason| event["reason"] == reason));
    fitting.max_by_key(|event| text(&event["lastTimestamp"])).map(|event| text(&event["message"]))
}

/// Returns the state of podrun's container, whatever a webhook has put beside it.
fn state(pod: &Value) -> &Value {
    let ours = list(&pod["spec"]["containers"]).find(|one| one["command"][0] == "podrun");
    let is_ours = |status: &&Value| ours.is_some_and(|ours| ours["name"] == status["name"]);
    list(&pod["status"]["containerStatuses"]).find(is_ours).map_or(&Value::Null, |it| &it["state"])
}

pub(crate) fn is_running(pod: &Value) -> bool {
    state(pod)["running"].is_object()
}

pub(crate) fn has_succeeded(pod: &Value) -> bool {
    state(pod)["terminated"]["exitCode"] == 0
}

pub(crate) fn is_deleted(pod: &Value) -> bool {
    !pod["metadata"]["deletionTimestamp"].is_null()
}

pub(crate) fn has_finished(job: &Value) -> bool {
    ["Complete", "Failed"].iter().any(|kind| condition(job, kind, "True").is_some())
}

/// Why a Job has no pod for an index. `events` are the Job's.
pub(crate) fn of_job(job: &Value, events: &[Value]) -> Obstacle {
    use Prospect::{Blocked, Hopeless, Slow};
    if let Some(failed) = condition(job, "Failed", "True") {
        return Obstacle::new(
            Hopeless,
            format!("has a Job that has failed: {}", text(&failed["message"])),
            SEE_EVENTS,
        );
    } else if job.is_null() || has_finished(job) {
        return Obstacle::new(Hopeless, "has no Job any more", "start the job again");
    } else if job["spec"]["suspend"] == true {
        return Obstacle::new(Slow, "is waiting in its queue", WAIT);
    }
    let Some(why) = said(events, &["FailedCreate"]) else {
        return Obstacle::new(Slow, "has not been made", SEE_EVENTS);
    };
    // The pod's name, before this, differs in each event.
    let why = why.split_once("is forbidden: ").map_or(&*why, |(_, why)| why);
    if why.contains("exceeded quota") {
        Obstacle::new(Blocked, format!("is over a quota: {why}"), "ask for less, or give --wait")
    } else if why.contains("must specify") {
        Obstacle::new(
            Hopeless,
            format!("is refused by a quota: {why}"),
            "give --cores-per-host and --memory-per-host",
        )
    } else {
        // A webhook that is down, or a service account that is still being made, may yet admit it.
        let prospect = if why.contains("violates PodSecurity") { Hopeless } else { Blocked };
        Obstacle::new(prospect, format!("is refused: {why}"), "change the --pod-template")
    }
}

/// Returns `None` for a pod that runs. `events` are the pod's.
pub(crate) fn of_pod(pod: &Value, events: &[Value]) -> Option<Obstacle> {
    use Prospect::{Blocked, Hopeless, Slow};
    if let Some(why) = disruption(pod) {
        return Some(Obstacle::new(Slow, format!("{why}, and has no successor yet"), WAIT));
    } else if is_running(pod) {
        return None;
    }
    let statuses = ["initContainerStatuses", "containerStatuses"].map(|key| &pod["status"][key]);
    let of_containers = statuses.into_iter().flat_map(list).find_map(|it| of_container(it, events));
    Some(of_containers.unwrap_or_else(|| {
        if pod["status"]["phase"] == "Failed" {
            let why = text(&pod["status"]["message"]);
            Obstacle::new(Blocked, format!("was turned away by its node: {why}"), SEE_EVENTS)
        } else if let Some(unscheduled) = condition(pod, "PodScheduled", "False") {
            let why = text(&unscheduled["message"]);
            let what = format!(
                "cannot be scheduled: {}",
                why.split(". preemption:").next().unwrap_or_default()
            );
            let has_node_coming = said(events, &["TriggeredScaleUp", "Nominated"]).is_some()
                || !pod["status"]["nominatedNodeName"].is_null()
                || unscheduled["reason"] == "SchedulingGated";
            match has_node_coming {
                true => Obstacle::new(Slow, "is waiting for a node", WAIT),
                false if why.contains("not found") => {
                    Obstacle::new(Blocked, what, "create it, or correct the pod template")
                }
                false => Obstacle::new(Blocked, what, "ask for less, or give --wait"),
            }
        } else if let Some(why) =
            said(events, &["FailedMount", "FailedAttachVolume", "FailedCreatePodSandBox"])
                // Our own Secret is made just after the Jobs.
                .filter(|why| {
                    !why.contains("podrun-secret") && said(events, &["Pulling", "Pulled"]).is_none()
                })
        {
            let prospect = if why.ends_with("not found") { Blocked } else { Slow };
            Obstacle::new(
                prospect,
                format!("cannot be set up: {why}"),
                "check the template's volumes",
            )
        } else if let Some(pulling) = said(events, &["Pulling"]) {
            Obstacle::new(Slow, format!("is starting: {pulling}"), WAIT)
        } else {
            Obstacle::new(
                if has_succeeded(pod) { Hopeless } else { Slow },
                "has not started",
                SEE_EVENTS,
            )
        }
    }))
}

fn of_container(status: &Value, events: &[Value]) -> Option<Obstacle> {
    use Prospect::{Blocked, Hopeless};
    let (waiting, ended) = (&status["state"]["waiting"], &status["state"]["terminated"]);
    let (details, image) = (if ended.is_null() { waiting } else { ended }, text(&status["image"]));
    let (reason, why) = (text(&details["reason"]), text(&details["message"]));
    let lacks_podrun = why.contains("executable file") && why.contains("podrun");
    Some(match &*reason {
        _ if lacks_podrun => Obstacle::new(
            Hopeless,
            format!("finds no podrun in the PATH of image {image}"),
            "add `pip install podrun` to the image",
        ),
        _ if why.contains("is no role") => Obstacle::new(
            Hopeless,
            format!("has too old a podrun in image {image}"),
            "install this machine's version there",
        ),
        "ErrImagePull" | "ImagePullBackOff" | "ErrImageNeverPull" | "InvalidImageName" => {
            let of_pull = events
                .iter()
                .map(|event| text(&event["message"]))
                .find(|one| one.starts_with("Failed to pull"));
            let why = of_pull.filter(|_| reason == "ImagePullBackOff").unwrap_or(why);
            let is_final = ["ErrImageNeverPull", "InvalidImageName"].contains(&&*reason)
                || REFUSALS.iter().any(|sign| why.to_lowercase().contains(sign));
            let fix = "check its name, and the template's `imagePullSecrets`";
            Obstacle::new(
                if is_final { Hopeless } else { Blocked },
                format!("cannot pull image {image}: {why}"),
                fix,
            )
        }
        "CreateContainerConfigError"
        | "CreateContainerError"
        | "RunContainerError"
        | "CrashLoopBackOff" => {
            Obstacle::new(Blocked, format!("cannot start: {why}"), "check the --pod-template")
        }
        _ if ended.is_object() && ended["exitCode"] != 0 => {
            let (name, code) = (text(&status["name"]), &ended["exitCode"]);
            let why = if why.is_empty() { reason } else { why };
            Obstacle::new(
                Hopeless,
                format!("has failed in container {name}, with code {code}: {why}"),
                "check the image and the --pod-template",
            )
        }
        _ => return None,
    })
}

/// Says how the cluster, or a user, has taken the pod away.
fn disruption(pod: &Value) -> Option<String> {
    let by_node = Some(&pod["status"]).filter(|status| status["reason"] == "Evicted");
    let evicted = by_node.or_else(|| condition(pod, "DisruptionTarget", "True"));
    let evicted = evicted.map(|how| format!("was evicted ({})", text(&how["message"])));
    evicted.or_else(|| is_deleted(pod).then(|| "was deleted".into()))
}

/// Returns how a pod that has run has ended, if it has. An eviction is `Stopped`.
pub(crate) fn death(subject: &str, pod: Option<&Value>) -> Option<Error> {
    let stopped = |how| Error {
        kind: FailureKind::Stopped,
        ..Error::with_code(143, format!("{subject} {how}"))
    };
    let Some(pod) = pod else { return Some(stopped("was deleted".into())) };
    let ended = &state(pod)["terminated"];
    if ended["reason"] == "OOMKilled" {
        let resources =
            list(&pod["spec"]["containers"]).map(|one| &one["resources"]["limits"]["memory"]);
        let limit = resources.map(text).find(|limit| !limit.is_empty());
        let limit = limit.map_or("for lack of memory on its node".into(), |limit| {
            format!("at its limit of {limit}")
        });
        let cause = format!(
            "{subject} was OOMKilled {limit}; raise --memory-per-host, which counts /dev/shm too"
        );
        return Some(Error { kind: FailureKind::OutOfMemory, ..Error::with_code(137, cause) });
    }
    // A pod that has outgrown its own limits would do so again.
    let is_own_fault = pod["status"]["reason"] == "Evicted"
        && condition(pod, "DisruptionTarget", "True").is_none();
    match disruption(pod) {
        Some(how) if is_own_fault => Some(Error::new(format!("{subject} {how}"))),
        Some(how) => Some(stopped(how)),
        None => ended["exitCode"]
            .as_u64()
            .map(|code| Error::new(format!("{subject} has exited with code {code}"))),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::Prospect::{Blocked, Hopeless, Slow};
    use super::*;

    fn pod(state: &Value) -> Value {
        json!({
            "spec": { "containers": [{ "name": "a", "command": ["podrun"] }] },
            "status": { "containerStatuses": [{ "name": "a", "image": "i", "state": state }] },
        })
    }

    #[test]
    fn only_a_registry_that_may_answer_later_is_waited_for() {
        let of = |reason, message, events: &[Value]| {
            let waiting = json!({ "waiting": { "reason": reason, "message": message } });
            of_pod(&pod(&waiting), events).unwrap().prospect
        };
        assert_eq!(of("ErrImagePull", "pull QPS exceeded", &[]), Blocked);
        assert_eq!(of("ErrImagePull", "pull access denied", &[]), Hopeless);
        assert_eq!(of("ImagePullBackOff", "Back-off pulling image", &[]), Blocked);
        let failed = json!({ "reason": "Failed", "message": "Failed to pull image: not found" });
        assert_eq!(of("ImagePullBackOff", "Back-off pulling image", &[failed]), Hopeless);
        assert_eq!(
            of("CreateContainerError", "executable file `podrun` not found in $PATH", &[]),
            Hopeless
        );
        assert_eq!(of("ContainerCreating", "", &[]), Slow);
    }

    #[test]
    fn a_node_that_an_autoscaler_adds_is_waited_for() {
        let unscheduled =
            json!({ "type": "PodScheduled", "status": "False", "message": "0/3 nodes" });
        let pod = json!({ "status": { "conditions": [unscheduled] } });
        assert_eq!(of_pod(&pod, &[]).unwrap().prospect, Blocked);
        assert_eq!(
            of_pod(&pod, &[json!({ "reason": "TriggeredScaleUp" })]).unwrap().prospect,
            Slow
        );
    }

    #[test]
    fn a_pod_that_outgrows_its_own_limit_is_not_replaced_for_free() {
        let mut pod = pod(&json!({ "terminated": { "exitCode": 137 } }));
        pod["status"]["reason"] = "Evicted".into();
        assert_eq!(death("it", Some(&pod)).unwrap().kind, FailureKind::Other);
        pod["status"]["conditions"] = json!([{ "type": "DisruptionTarget", "status": "True" }]);
        assert_eq!(death("it", Some(&pod)).unwrap().kind, FailureKind::Stopped);
    }
}
