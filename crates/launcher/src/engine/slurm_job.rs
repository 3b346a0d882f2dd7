//! Asks Slurm's controller about a job: its time, and what it has on each node.

use std::collections::{BTreeSet, HashMap};
use std::process::Command;
use std::time::Duration;

use podrun_layout::hosts;
use podrun_process::child;

const QUERY_TIMEOUT: Duration = Duration::from_secs(30);

/// What a step must ask for, to get all that the job has on one node.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Grant {
    /// The id of the heterogeneous job, and the number of the node's component in it.
    pub component: Option<(String, String)>,
    /// GPUs and the like, as `--gres` takes them. It is empty if a step inherits them all.
    pub resources: String,
}

/// Returns the time until the job ends, or the first of its components.
pub(super) fn time_left(job_id: &str) -> Option<Duration> {
    let answer =
        ask("squeue", &["--noheader", "--Format=JobID,HetJobID,TimeLeft", "--jobs", job_id])?;
    let own = answer.lines().filter_map(|line| {
        let [id, whole, left] = line.split_whitespace().collect::<Vec<_>>().try_into().ok()?;
        is_own(job_id, [id, whole]).then(|| time(left))?
    });
    own.min()
}

/// Returns the grants by the nodes' names.
pub(super) fn grants(job_id: &str) -> Option<HashMap<String, Grant>> {
    Some(read_grants(&ask("scontrol", &["--details", "show", "job", job_id])?, job_id))
}

fn ask(program: &str, arguments: &[&str]) -> Option<String> {
    let mut query = Command::new(program);
    // These variables are the user's filters and formats, which might hide the job.
    let is_option = |name: &[u8]| name.starts_with(b"SQUEUE_") || name.starts_with(b"SCONTROL_");
    let options = std::env::vars_os().filter(|(name, _)| is_option(name.as_encoded_bytes()));
    options.for_each(|(name, _)| _ = query.env_remove(name));
    query.args(arguments);
    child::whole_output(query, QUERY_TIMEOUT)
}

/// One task of an array has the array's id, and for that Slurm lists all the tasks. `ids` are a
/// listed job's own, and that of the heterogeneous job that it may be a component of.
fn is_own(job_id: &str, ids: [&str; 2]) -> bool {
    ids.contains(&job_id)
}

fn read_grants(answer: &str, job_id: &str) -> HashMap<String, Grant> {
    let lines: Vec<_> = answer.lines().map(str::trim_start).collect();
    let mut grants = HashMap::new();
    for job in lines.chunk_by(|_, next| !next.starts_with("JobId=")) {
        let [id, whole, number] =
            ["JobId=", "HetJobId=", "HetJobOffset="].map(|name| field(job[0], name));
        if !is_own(job_id, [id, whole]) {
            continue;
        }
        let component = (!whole.is_empty()).then(|| (whole.into(), number.into()));
        let names = to_ask_for(job);
        for line in job.iter().filter(|line| line.starts_with("Nodes=")) {
            let resources = resources(&names, field(line, "GRES="));
            for node in hosts::parse_list(field(line, "Nodes=")).unwrap_or_default() {
                let grant = Grant { component: component.clone(), resources: resources.clone() };
                grants.insert(node.name, grant);
            }
        }
    }
    grants
}

fn field<'a>(line: &'a str, name: &str) -> &'a str {
    line.split(' ').find_map(|one| one.strip_prefix(name)).unwrap_or_default()
}

/// Returns the names of the resources that a step must count out. It inherits the job's request
/// otherwise, which suits one task on each of some nodes only if that was made for each node.
fn to_ask_for<'a>(job: &[&'a str]) -> BTreeSet<&'a str> {
    let asked = |key: &'static str| {
        let entries = job.iter().filter_map(move |line| line.strip_prefix(key));
        let entries = entries.flat_map(|all| all.trim_end().split(','));
        entries.filter_map(|one| one.strip_prefix("gres")?.split([':', '/', '=']).nth(1))
    };
    let by_node: BTreeSet<_> = asked("TresPerNode=").collect();
    let others = ["TresPerJob=", "TresPerSocket=", "TresPerTask="].into_iter().flat_map(asked);
    let others: BTreeSet<_> = others.collect();
    if others.is_subset(&by_node) { BTreeSet::new() } else { &by_node | &others }
}

/// Reads `gpu:a100:2(IDX:0,3),nic(CNT:1)` as `gpu:2,nic:1`. Slurm may refuse a step that names a
/// model, if its job did not.
fn resources(names: &BTreeSet<&str>, listed: &str) -> String {
    let count = |entry: &str, name: &str| {
        let (head, detail) = entry.trim_start_matches(',').split_once('(')?;
        let count = detail.strip_prefix("CNT:").or(head.rsplit(':').next())?;
        count.parse::<u64>().ok().filter(|_| head.split(':').next() == Some(name))
    };
    let request = |name: &&str| {
        let counts = listed.split(')').filter_map(|entry| count(entry, name));
        format!("{name}:{}", counts.fold(0, u64::saturating_add))
    };
    names.iter().map(request).collect::<Vec<_>>().join(",")
}

/// Reads `[[days-]hours:]minutes:seconds`.
fn time(text: &str) -> Option<Duration> {
    let fields = text.rsplit([':', '-']).zip([1, 60, 3600, 86_400]);
    let seconds = fields.map(|(field, unit)| Some(u64::from(field.parse::<u32>().ok()?) * unit));
    seconds.sum::<Option<u64>>().map(Duration::from_secs)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_and_resources_are_read_as_slurm_writes_them() {
        let seconds = ["4:59", "1:00:00", "2-00:00:01", "UNLIMITED"]
            .map(|text| time(text).map(|time| time.as_secs()));
        assert_eq!(seconds, [Some(299), Some(3600), Some(172_801), None]);
        let listed = "gpu:a100:2(IDX:0,3),gpu:v100:1(IDX:1),nic(CNT:1),shard:3(2/4,1/4)";
        let request = |job: &[&str]| resources(&to_ask_for(job), listed);
        assert_eq!(request(&["TresPerTask=gres:gpu:1"]), "gpu:3");
        let newer = ["TresPerNode=gres/nic:1", "TresPerTask=cpu=2,gres/gpu=1"];
        assert_eq!(request(&newer), "gpu:3,nic:1");
        assert_eq!(request(&["TresPerNode=gres/gpu:a100:2", "TresPerTask=cpu=2"]), "");
    }
}
