//! Compares the hosts' facts, and says in what they differ.

use std::collections::BTreeSet;

use indexmap::IndexMap;
use podrun_console::Error;
use podrun_layout::{Gpu, Layout};
use podrun_protocol::facts::Facts;
use podrun_protocol::{HostInfo, facts};

use super::session::Setup;
use crate::agents::Agents;
use crate::host_names::{grouped, named};

/// Hosts that have other code in one of these would train one model with two programs.
const SCRIPTS: [&str; 2] = ["py", "sh"];

/// Returns how the hosts differ. Also warns of hosts that are one machine under several names.
pub(super) fn compare(
    setup: &Setup<'_>,
    agents: &Agents,
    layout: &Layout,
    infos: &[(usize, HostInfo)],
    warnings: &mut Vec<String>,
) -> Result<Vec<String>, Error> {
    let all = infos.iter().map(|(host, info)| (agents.name(*host), info));
    let machines = grouped(all.clone().map(|(name, info)| (info.machine.clone(), name)));
    if let Some((_, names)) = machines.iter().find(|(_, names)| names.len() > 1) {
        let why = format!("{} are one machine; name it once", named(names));
        if setup.hosts.uses_mpi {
            return Err(Error::usage(why));
        }
        warnings.push(why);
    }
    let (here, own_name) = (podrun_net::network_id(), podrun_net::host_name());
    let is_outside = infos.iter().all(|(_, info)| info.machine != here);
    // The launcher's pod has none of the volumes that hold the program.
    let has_files = setup.hosts.settings.pods.is_none();
    let own = setup.program.filter(|_| is_outside && has_files).map(facts::of_files);
    let hosts: Vec<_> = all.map(|(name, info)| (name, &info.facts)).collect();
    check_scripts(&hosts).map_err(Error::usage)?;
    let mut found = differences(&hosts, own.as_ref().map(|own| (&*own_name, own)));
    found.extend(gpu_difference(layout.hosts.iter().zip(infos).map(|(plan, (_, info))| {
        let gpus = info.inventory.gpus.iter().filter(|gpu| plan.gpus.contains(&gpu.cuda_name));
        (&*plan.name, gpus.collect())
    })));
    Ok(found)
}

/// Returns a warning if these hosts' GPUs are not all of one model, or only some hosts have any.
pub(crate) fn gpu_difference<'a>(
    hosts: impl Iterator<Item = (&'a str, Vec<&'a Gpu>)>,
) -> Option<String> {
    let groups = grouped(hosts.flat_map(|(name, gpus)| {
        let mut models = BTreeSet::from_iter(gpus.iter().map(|gpu| &*gpu.model));
        models.extend(gpus.is_empty().then_some("none"));
        models.into_iter().map(move |model| (model.into(), name))
    }));
    let advice = "the bits may follow the layout";
    listed(&groups).map(|each| format!("the GPUs differ in their model: {each}; {advice}"))
}

/// Says which hosts have which value, if there are several values.
fn listed(groups: &IndexMap<String, Vec<&str>>) -> Option<String> {
    let each = groups.iter().map(|(value, names)| format!("{value} on {}", named(names)));
    (groups.len() > 1).then(|| Vec::from_iter(each).join(", and "))
}

/// Refuses hosts that have different contents in a script that the command names.
fn check_scripts(hosts: &[(&str, &Facts)]) -> Result<(), String> {
    let is_script = |subject: &&String| {
        subject.starts_with(facts::FILE)
            && SCRIPTS.iter().any(|one| subject.ends_with(&format!(".{one}\"")))
    };
    let conflict = |subject: &String| {
        let having = hosts.iter().copied().filter(|(_, facts)| facts.contains_key(subject));
        difference(subject, having)
    };
    subjects(hosts).into_iter().filter(is_script).find_map(conflict).map_or(Ok(()), Err)
}

/// Returns a warning for each fact on which the hosts differ. A `launcher` that is on none of them
/// is compared too, in the facts that it has.
pub(crate) fn differences(
    hosts: &[(&str, &Facts)],
    launcher: Option<(&str, &Facts)>,
) -> Vec<String> {
    let of_all = |subject: &String| {
        let launcher = launcher.filter(|(_, facts)| facts.contains_key(subject));
        difference(subject, launcher.into_iter().chain(hosts.iter().copied()))
    };
    subjects(hosts).into_iter().filter_map(of_all).collect()
}

fn subjects<'a>(hosts: &[(&str, &'a Facts)]) -> BTreeSet<&'a String> {
    hosts.iter().flat_map(|(_, facts)| facts.keys()).collect()
}

fn difference<'a>(
    subject: &str,
    hosts: impl Iterator<Item = (&'a str, &'a Facts)>,
) -> Option<String> {
    let value = |facts: &Facts| facts.get(subject).cloned().unwrap_or_else(|| "missing".into());
    let groups = grouped(hosts.map(|(name, facts)| (value(facts), name)));
    let advice = match subject.starts_with(facts::FILE) {
        true => "--sync copies the working directory",
        false => "the bits may differ from those of one machine",
    };
    listed(&groups).map(|each| format!("the hosts differ in {subject}: {each}; {advice}"))
}
