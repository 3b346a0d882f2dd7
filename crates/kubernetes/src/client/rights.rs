//! Checks the user's rights before anything is made, since one that may not delete would leave it.

use podrun_console::Error;
use serde_json::{Value, json};

use super::kubectl::Kubectl;

/// Each resource, with its API group and its verbs. `examples/kubernetes/role.yaml` grants them.
const NEEDED: [(&str, &str, &str); 7] = [
    ("jobs", "batch", "create list get patch delete"),
    ("pods", "", "list get"),
    ("pods/exec", "", "create"),
    ("pods/log", "", "get"),
    ("services", "", "create delete"),
    ("secrets", "", "create delete"),
    ("events", "", "list"),
];

pub(crate) fn check(kubectl: &Kubectl) -> Result<(), Error> {
    let namespace = kubectl.namespace.as_deref().unwrap_or_default();
    let rights = || {
        NEEDED
            .iter()
            .flat_map(|&(name, group, verbs)| verbs.split(' ').map(move |verb| (verb, name, group)))
    };
    let review = |(verb, name, group): (&str, &str, &str)| {
        let (resource, subresource) = name.split_once('/').unwrap_or((name, ""));
        let attributes = json!({ "namespace": namespace, "verb": verb, "group": group, "resource": resource, "subresource": subresource });
        json!({ "apiVersion": "authorization.k8s.io/v1", "kind": "SelfSubjectAccessReview", "spec": { "resourceAttributes": attributes } })
    };
    let list = json!({ "apiVersion": "v1", "kind": "List", "items": Value::from_iter(rights().map(review)) });
    let answers = kubectl.json("reach the cluster", &["create", "--validate=false"], Some(&list));
    let answers = answers.map_err(|error| {
        Error::new(format!("{}; check that `kubectl get pods` works", error.cause))
    })?;
    let refused = rights().zip(answers).filter(|(_, answer)| answer["status"]["allowed"] != true);
    let refused: Vec<_> = refused.map(|((verb, name, _), _)| format!("{verb} {name}")).collect();
    if refused.is_empty() {
        return Ok(());
    }
    Err(Error::new(format!(
        "in namespace {namespace}, you lack the rights to {}; ask for the role `edit` there, or give another --namespace",
        refused.join(", ")
    )))
}
