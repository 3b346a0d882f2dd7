//! Reads the user's pod template. kubectl parses it, so it means what it means to Kubernetes.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use podrun_console::Error;
use serde_json::{Value, json};

use super::kubectl::Kubectl;

/// This is above what Kubernetes stores of one object.
const MAX_MIB: u64 = 2;

/// Returns a pod's `metadata` and `spec`, with one container.
pub(crate) fn read(path: &Path) -> Result<Value, Error> {
    let wrong = |why: &str| Error::usage(format!("the pod template {path:?}: {why}"));
    let mut bytes = Vec::new();
    let read =
        File::open(path).and_then(|file| file.take((MAX_MIB << 20) + 1).read_to_end(&mut bytes));
    if read.map_err(|error| wrong(&error.to_string()))? as u64 > MAX_MIB << 20 {
        return Err(wrong(&format!("it is over {MAX_MIB} MiB; name the manifest of one Pod")));
    }
    let fix = "write the manifest of one Pod, with `apiVersion: v1` and `kind: Pod`";
    let output = Kubectl::convert("read it", &bytes, "json");
    let output =
        output.map_err(|error| wrong(&format!("{}; {fix}", without_content(&error.cause))))?;
    let pod: Value = serde_json::from_slice(&output).map_err(|_| wrong(fix))?;
    if pod["kind"] != "Pod" {
        return Err(wrong(&format!("it is a {}; {fix}", pod["kind"].as_str().unwrap_or_default())));
    }
    let is_known =
        |key: &&String| ["apiVersion", "kind", "metadata", "spec", "status"].contains(&&***key);
    if let Some(key) = pod.as_object().and_then(|fields| fields.keys().find(|key| !is_known(key))) {
        return Err(wrong(&format!(
            "it has the field {key:?} beside `metadata` and `spec`; indent that under one of them"
        )));
    }
    check(&pod).map_err(wrong)?;
    let metadata = json!({ "labels": pod["metadata"]["labels"], "annotations": pod["metadata"]["annotations"] });
    Ok(json!({ "metadata": metadata, "spec": pod["spec"] }))
}

/// kubectl quotes a whole object that has no kind, with any secret in it.
fn without_content(message: &str) -> &str {
    message.split(" in '{").next().unwrap_or_default()
}

/// Refuses what podrun would have to overrule, and what has not the form that it fills in.
fn check(pod: &Value) -> Result<(), &'static str> {
    let (spec, container) = (&pod["spec"], &pod["spec"]["containers"][0]);
    let resources = &container["resources"];
    let maps = [
        spec,
        container,
        resources,
        &resources["limits"],
        &resources["requests"],
        &pod["metadata"]["labels"],
        &pod["metadata"]["annotations"],
    ];
    let lists = [
        &spec["containers"],
        &spec["volumes"],
        &container["env"],
        &container["ports"],
        &container["volumeMounts"],
    ];
    if !maps.iter().all(|it| it.is_null() || it.is_object())
        || !lists.iter().all(|it| it.is_null() || it.is_array())
    {
        Err(
            "a field that must be a list is none, or the other way round; check the dashes and the indentation",
        )
    } else if !spec["containers"][1].is_null() {
        Err(
            "a second container would never end; move it to `initContainers`, with `restartPolicy: Always`",
        )
    } else if !container["command"].is_null() || !container["args"].is_null() {
        Err(
            "podrun sets the container's command; drop `command` and `args`, and name the program after podrun's options",
        )
    } else if !spec["hostname"].is_null() || !spec["subdomain"].is_null() {
        Err("podrun names the pods; drop `hostname` and `subdomain`")
    } else if !spec["restartPolicy"].is_null() && spec["restartPolicy"] != "Never" {
        Err("podrun restarts the job itself; drop `restartPolicy`, and give --restarts")
    } else {
        Ok(())
    }
}
