//! Writes traces in Chrome's JSON format, which Perfetto and `torch.profiler` use too.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::path::Path;

use podrun_protocol::InstanceTrace;
use podrun_rendezvous::{Activity, Phase};
use serde_json::{Value, json};

const START: &str = r#"{"writer":"podrun profile","traceEvents":["#;
/// An instance's rows, from the top.
const TRACKS: [&str; 7] =
    ["steps", "phases", "calls", "waits", "sums on the host", "sent", "received"];
/// Threads' spans may overlap in part, which one row cannot show. So a track has further lanes.
const MAX_LANES: usize = 1000;

pub fn is_trace(path: &Path) -> bool {
    let mut start = [0; START.len()];
    File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
        && start == START.as_bytes()
}

/// Returns the index of its track, its name, and its details.
fn describe(activity: Activity) -> (usize, String, Value) {
    match activity {
        Activity::Step(step) => (0, format!("step {step}"), json!({})),
        Activity::Phase(phase) => (1, name_of(phase).into(), json!({})),
        Activity::Call(words) => (2, podrun_collective::describe_call(words), json!({})),
        Activity::Wait => (3, "waiting".into(), json!({})),
        Activity::Combine => (4, "adding gradients".into(), json!({})),
        Activity::Sent(peer, bytes) => (5, format!("to instance {peer}"), json!({"bytes": bytes})),
        Activity::Received(peer, bytes) => {
            (6, format!("from instance {peer}"), json!({"bytes": bytes}))
        }
    }
}

fn name_of(phase: Phase) -> &'static str {
    ["start-up", "data", "compute", "communication", "optimizer", "saving", "other"][phase as usize]
}

/// Times count from `origin`, in microseconds.
fn events_of(
    InstanceTrace { instance, host, events, .. }: &InstanceTrace,
    origin: u64,
) -> Vec<Value> {
    let (pid, micros) = (instance.0 + 1, |nanos: u64| nanos as f64 / 1000.0);
    let metadata = |name, tid: usize, args: Value| json!({"ph": "M", "name": name, "pid": pid, "tid": tid, "args": args});
    let mut all = vec![
        metadata("process_name", 0, json!({"name": format!("instance {instance} on {host}")})),
        metadata("process_sort_index", 0, json!({"sort_index": pid})),
    ];
    // By row: when its last span ends.
    let mut ends = BTreeMap::<usize, u64>::new();
    let mut events = events.clone();
    events.sort_by_key(|event| event.start);
    for event in events {
        let (track, name, args) = describe(event.activity);
        let top = (pid * TRACKS.len() + track) * MAX_LANES;
        let is_free = |row: &usize| ends.get(row).is_none_or(|&end| end <= event.start);
        let tid = (top..top + MAX_LANES).find(is_free).unwrap_or(top);
        if ends.insert(tid, event.end).is_none() {
            all.push(metadata("thread_name", tid, json!({"name": TRACKS[track]})));
            all.push(metadata("thread_sort_index", tid, json!({"sort_index": tid})));
        }
        let (ts, dur) = (micros(event.start - origin), micros(event.end - event.start));
        all.push(json!({"ph": "X", "name": name, "cat": TRACKS[track], "pid": pid, "tid": tid,
                        "ts": ts, "dur": dur, "args": args}));
    }
    all
}

pub fn write(file: File, traces: &[InstanceTrace]) -> io::Result<()> {
    let starts = traces.iter().flat_map(|trace| &trace.events).map(|event| event.start);
    let (origin, mut out) = (starts.min().unwrap_or(0), BufWriter::new(file));
    write!(out, "{START}")?;
    for (index, event) in traces.iter().flat_map(|trace| events_of(trace, origin)).enumerate() {
        write!(out, "{}\n{event}", if index == 0 { "" } else { "," })?;
    }
    writeln!(out, "\n],\"baseTimeNanoseconds\":{origin}}}")?;
    out.flush()
}
