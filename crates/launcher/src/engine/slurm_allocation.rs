//! Reads the Slurm allocation that this process runs in.

use std::collections::HashSet;

use podrun_layout::hosts::{self, ListedHost};
use podrun_layout::variables::{self, text};

use super::interface::Allocation;
use super::slurm_job::time_left;

pub(super) const SCHEDULER: &str = "Slurm";
/// Step ids from here on are those of the batch script, and of the shell that `salloc` starts.
const SPECIAL_STEPS: u32 = 0xffff_fff0;

/// In a step, this returns that step's nodes. In an instance of a podrun job, it returns `None`.
pub(super) fn find() -> Result<Option<Allocation>, String> {
    let job_id = text("SLURM_JOB_ID").filter(|_| text(variables::RENDEZVOUS).is_none());
    let Some(job_id) = job_id else { return Ok(None) };
    let step_tasks = text("SLURM_STEP_NUM_TASKS");
    let is_in_step = step_tasks.as_ref().is_some_and(|tasks| tasks != "1");
    let is_ordinary = text("SLURM_STEP_ID")
        .and_then(|id| id.parse().ok())
        .is_some_and(|id: u32| id < SPECIAL_STEPS);
    let is_lone_task = step_tasks.is_some() && !is_in_step && is_ordinary;
    let nodes = match is_in_step {
        true => nodes("SLURM_STEP_NODELIST", text("SLURM_STEP_TASKS_PER_NODE"))?,
        false => nodes_of_job()?,
    };
    let is_first_task = !is_in_step || text("SLURM_PROCID").is_none_or(|task| task == "0");
    Ok((!nodes.is_empty()).then_some(Allocation {
        scheduler: SCHEDULER,
        job_id,
        nodes,
        is_first_task,
        is_lone_task,
        time_left,
    }))
}

/// A heterogeneous job has these variables for each component, and the plain ones for its first.
fn nodes_of_job() -> Result<Vec<ListedHost>, String> {
    let is_component = |suffix: &String| text(&format!("SLURM_JOB_NODELIST{suffix}")).is_some();
    let components = (0..).map(|number| format!("_HET_GROUP_{number}")).take_while(is_component);
    let mut suffixes: Vec<_> = components.collect();
    if suffixes.is_empty() {
        suffixes.push(String::new());
    }
    let (mut all, mut earlier) = (Vec::new(), HashSet::new());
    for suffix in suffixes {
        let value = |name| text(&format!("{name}{suffix}"));
        // Unless the user has asked for tasks, SLURM_TASKS_PER_NODE counts the CPUs.
        let asked = value("SLURM_NTASKS").or(value("SLURM_NTASKS_PER_NODE"));
        let tasks = asked.and(value("SLURM_TASKS_PER_NODE"));
        for node in nodes(&format!("SLURM_JOB_NODELIST{suffix}"), tasks)? {
            if !earlier.insert(node.name.clone()) {
                let fix = "give each its own nodes, as by `--exclusive`";
                return Err(format!("two components of Slurm's job share {}; {fix}", node.name));
            }
            all.push(node);
        }
    }
    Ok(all)
}

/// Returns the nodes in the variable `list`, each with a slot for each of its `tasks`.
fn nodes(list: &str, tasks: Option<String>) -> Result<Vec<ListedHost>, String> {
    let Some(names) = text(list) else { return Ok(Vec::new()) };
    let mut nodes = hosts::parse_list(&names).map_err(|why| format!("{list}: {why}"))?;
    if let Some(counts) = tasks.and_then(|tasks| task_counts(&tasks, nodes.len())) {
        nodes.iter_mut().zip(counts).for_each(|(node, count)| node.slots.wanted = Some(count));
    }
    Ok(nodes)
}

/// Reads `2(x3),1` as 2, 2, 2 and 1. Returns `None` unless that makes `nodes` counts.
fn task_counts(text: &str, nodes: usize) -> Option<Vec<usize>> {
    let mut counts = Vec::new();
    for entry in text.split(',') {
        let (count, times) = entry.trim_end_matches(')').split_once("(x").unwrap_or((entry, "1"));
        let times = times.parse().ok().filter(|&times| times <= nodes)?;
        let count = count.parse().ok().filter(|&count: &usize| count > 0)?;
        counts.extend(std::iter::repeat_n(count, times));
    }
    (counts.len() == nodes).then_some(counts)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_are_read_as_slurm_writes_them() {
        assert_eq!(task_counts("2(x3),1", 4), Some(vec![2, 2, 2, 1]));
        let wrong = ["2(x3)", "2(x99999999999)", "0,1", "x"];
        assert!(wrong.iter().all(|text| task_counts(text, 2).is_none()));
    }
}
