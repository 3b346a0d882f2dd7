//! Puts a job's samples into words: who waits for whom, and the stacks, grouped.

use std::time::Duration;

use podrun_layout::ranges;
use podrun_layout::text::counted;
use podrun_protocol::{ProcessState, Sample, Stack};

/// The smallest groups are shown, since the odd one out is the likely cause.
const MAX_GROUPS: usize = 8;
const MAIN_FRAMES: usize = 20;
const OTHER_FRAMES: usize = 4;
const OTHER_THREADS: usize = 6;
const TORCH_COLLECTIVES: &str = "torch/distributed/distributed_c10d.py:";
const DDP: [&str; 2] = ["torch/nn/parallel/distributed.py:", "torch/distributed/utils.py:"];

pub(crate) struct StallReport {
    pub summary: String,
    pub details: Vec<String>,
}

/// Instances that do the same, with one of their samples.
struct SimilarInstances<'a> {
    instances: Vec<usize>,
    /// Their host, if they share one and the job has several.
    host: Option<&'a str>,
    activity: String,
    is_waiting: bool,
    sample: &'a Sample,
}

pub(super) fn wait(sample: &Sample) -> Option<&(String, String)> {
    sample.status.as_ref()?.wait.as_ref()
}

/// Gloo and NCCL do not tell us of their waits, so those are known by the stack.
fn call_of_pytorch(sample: &Sample, is_busy: bool) -> Option<&str> {
    let frames = main_frames(sample);
    let innermost = frames.last().filter(|_| sample.state != ProcessState::Stopped)?;
    if innermost.starts_with(TORCH_COLLECTIVES) {
        frames.iter().find(|frame| frame.starts_with(TORCH_COLLECTIVES))?.rsplit(' ').next()
    } else if DDP.iter().any(|file| innermost.starts_with(file)) {
        Some("DistributedDataParallel")
    } else {
        (innermost.ends_with(" in _engine_run_backward") && !is_busy).then_some("backward")
    }
}

fn is_busy(before: Option<&Sample>, now: &Sample, time: Duration) -> bool {
    now.cpu.saturating_sub(before.map_or(Duration::ZERO, |before| before.cpu)) > time / 10
}

/// Returns what an instance has been doing over the `time` since `before`.
pub(crate) fn activity(before: Option<&Sample>, now: &Sample, time: Duration) -> String {
    match (now.state, wait(now)) {
        (ProcessState::Stopped, _) => "stopped by a signal".into(),
        (_, Some((call, missing))) => format!("waiting for {} in {call}", named(missing)),
        (ProcessState::Blocked, _) => "blocked in the kernel, as on a dead disk or mount".into(),
        _ if is_busy(before, now, time) => "busy".into(),
        _ => "asleep".into(),
    }
}

fn named(list: &str) -> String {
    format!("instance{} {list}", if list.contains([',', '-']) { "s" } else { "" })
}

fn main_frames(sample: &Sample) -> &[String] {
    sample.stacks.iter().flatten().next().map_or(&[], |stack| &stack.frames)
}

impl StallReport {
    /// `before` was sampled `time` earlier. The instances in `exited` have ended with code 0.
    pub fn new(before: &[Sample], now: &[Sample], time: Duration, exited: &[usize]) -> Self {
        let mut groups: Vec<SimilarInstances<'_>> = Vec::new();
        let call = |one| call_of_pytorch(one, is_busy(Sample::find_in(one, before), one, time));
        let is_waiting = |one| wait(one).is_some() || call(one).is_some();
        let late: Vec<_> =
            now.iter().filter(|one| !is_waiting(one)).map(|one| one.instance.0).collect();
        let awaited = match *late {
            [] => String::new(),
            _ => format!(" for {}", ranges::named("instance", &late)),
        };
        for sample in now {
            let activity = match call(sample).filter(|_| wait(sample).is_none()) {
                Some(call) => format!("waiting{awaited} in PyTorch's {call}"),
                None => activity(sample.find_in(before), sample, time),
            };
            let is_alike = |group: &&mut SimilarInstances<'_>| {
                group.activity == activity && main_frames(group.sample) == main_frames(sample)
            };
            match groups.iter_mut().find(is_alike) {
                Some(group) => {
                    group.instances.push(sample.instance.0);
                    group.host.take_if(|_| group.sample.host != sample.host);
                }
                None => groups.push(SimilarInstances {
                    instances: vec![sample.instance.0],
                    host: sample.host.as_deref(),
                    activity,
                    is_waiting: is_waiting(sample),
                    sample,
                }),
            }
        }
        let is_suspect = |group: &SimilarInstances<'_>| group.sample.state == ProcessState::Stopped;
        groups.sort_by_key(|one| (!is_suspect(one), one.is_waiting, one.instances.len()));

        let mut details: Vec<_> =
            groups.iter().take(MAX_GROUPS).flat_map(SimilarInstances::lines).collect();
        if let Some(more @ 1..) = groups.len().checked_sub(MAX_GROUPS) {
            details.push(format!("podrun: and {}", counted(more, "more group")));
        }
        let mut clauses: Vec<_> =
            groups.first().map(SimilarInstances::clause).into_iter().collect();
        clauses.extend(groups.iter().skip(1).last().map(SimilarInstances::clause));
        if !exited.is_empty() {
            clauses.push(format!("{} exited with code 0", ranges::named("instance", exited)));
        }
        Self { summary: clauses.join("; "), details }
    }
}

impl SimilarInstances<'_> {
    fn subject(&self) -> String {
        let verb = if self.instances.len() == 1 { "is" } else { "are" };
        let host = self.host.map(|host| format!(" on host {host}")).unwrap_or_default();
        format!("{}{host} {verb} {}", ranges::named("instance", &self.instances), self.activity)
    }

    fn clause(&self) -> String {
        // This finds the innermost frame outside the packages and Python's own library.
        let frames = main_frames(self.sample).iter();
        let is_own =
            |frame: &&String| frame.starts_with(['/', '<']) && !frame.contains("/lib/python");
        let place =
            frames.clone().rfind(is_own).or(frames.last()).filter(|_| wait(self.sample).is_none());
        self.subject() + &place.map(|frame| format!(" at {frame}")).unwrap_or_default()
    }

    fn lines(&self) -> Vec<String> {
        let mut lines = vec![format!("podrun: {}", self.subject())];
        lines.extend(shortened(main_frames(self.sample), MAIN_FRAMES));
        let mut others: Vec<&Stack> = Vec::new();
        for stack in self.sample.stacks.iter().flatten().skip(1) {
            if others.len() < OTHER_THREADS && others.iter().all(|one| one.frames != stack.frames) {
                others.push(stack);
                let whose = if stack.is_of_child { "a child process" } else { "another thread" };
                lines.push(format!("  {whose} of instance {}:", self.sample.instance));
                lines.extend(shortened(&stack.frames, OTHER_FRAMES));
            }
        }
        lines
    }
}

fn shortened(frames: &[String], most: usize) -> impl Iterator<Item = String> {
    let outer = frames.len().saturating_sub(most);
    let dots = (outer > 0).then_some("...");
    dots.into_iter()
        .chain(frames[outer..].iter().map(|one| &**one))
        .map(|line| format!("  | {line}"))
}
