//! `podrun resize` on one host.

use rustix::process::{Signal, kill_process};
use serde_json::Value;

use crate::sandbox::{Finished, Running, Sandbox, eventually, pid};

/// It would outlast any test, so that no resize races with its end.
const ENDLESS: &str = "demo --epochs 100000";
const SAVING: &str = "--checkpoint-dir saved --checkpoint-every 1000000";

fn start(sandbox: &Sandbox, line: &str) -> Running {
    let job = sandbox.start(line);
    sandbox.await_status(|status| status["live"]["instances"][0]["step"].as_u64() > Some(0));
    job
}

fn resize(sandbox: &Sandbox, options: &str) -> Finished {
    sandbox.start(&format!("podrun resize last {options}")).finish()
}

fn pids(sandbox: &Sandbox) -> Vec<Value> {
    let status = sandbox.await_status(|status| status["live"]["instances"].is_array());
    status["live"]["instances"].as_array().unwrap().iter().map(|one| one["pid"].clone()).collect()
}

fn stop(job: Running) -> Finished {
    job.signal(Signal::TERM);
    let stopped = job.finish();
    stopped.assert_cause(143, &["is saved"]);
    stopped
}

fn hash(sandbox: &Sandbox, folder: &str) -> String {
    let line = format!("podrun export {folder} out.safetensors >&2 && cat out.* | cksum; rm out.*");
    sandbox.run(&line).sorted_lines().concat()
}

/// Returns the hash of an unbroken run's state after `step`.
fn unbroken(step: u64, seed: u64) -> String {
    let (sandbox, folder) = (Sandbox::new(), format!("saved/step-{step:09}"));
    let options = format!("-n 1 --seed {seed} --checkpoint-dir saved --checkpoint-every {step}");
    let job = sandbox.start(&format!("exec podrun {ENDLESS} {options}"));
    eventually(|| sandbox.path(&folder).exists());
    stop(job);
    hash(&sandbox, &folder)
}

#[test]
fn a_job_grows_and_shrinks_with_no_restart_and_no_step_lost() {
    let sandbox = Sandbox::new();
    let job = start(&sandbox, &format!("exec podrun {ENDLESS} {SAVING} -n 2 -r 4"));
    for (count, layout) in [(3, "-n 3 -r 6 on"), (1, "-n 1 -r 2 on")] {
        assert!(resize(&sandbox, &format!("-n {count}")).sorted_lines()[0].contains(layout));
        assert_eq!(pids(&sandbox).len(), count);
    }
    let before = pids(&sandbox);
    assert!(resize(&sandbox, "-n 1").sorted_lines()[0].contains("already has -n 1 -r 2"));
    assert_eq!(pids(&sandbox), before);
    let stopped = stop(job);

    let record = sandbox.run("podrun status last --json").json();
    let resizes = record["resizes"].as_array().unwrap();
    assert!(record["restarts"] == 0 && resizes.len() == 2, "{record}");
    for one in resizes {
        assert!(stopped.stderr.contains(&format!("resuming after step {},", one["step"])));
        assert!(one["secs"].is_f64() && one["failure"].is_null(), "{one}");
    }
    assert!(sandbox.run("podrun status last").stdout.contains("\n-n 3 -r 6 on"));
    let step = record["instances"][0]["step"].as_u64().unwrap();
    let resized = hash(&sandbox, "saved");
    assert_eq!(resized, unbroken(step, 0));
    assert_ne!(resized, unbroken(step, 1));
    resize(&sandbox, "-n 2").assert_refused(2, &["has ended"]);
}

#[test]
fn a_resize_that_cannot_be_done_leaves_the_instances_alone() {
    let saving = [
        ("", 2, "--num-instances"),
        ("-n 0", 2, "--num-instances"),
        ("-n 2000", 2, "past the limit of 1024 per host"),
        ("-n 3 -H 'localhost max_slots=2'", 2, "max_slots of 2"),
        ("-H elsewhere", 2, "--engine local cannot start anything on elsewhere"),
    ];
    let not_saving = [("-n 1", 1, "its steps would be lost")];
    for (checkpoints, cases) in [(SAVING, &saving[..]), ("", &not_saving)] {
        let sandbox = Sandbox::new();
        let job = start(&sandbox, &format!("exec podrun {ENDLESS} {checkpoints} --engine local"));
        let before = pids(&sandbox);
        for &(options, code, words) in cases {
            resize(&sandbox, options).assert_refused(code, &[words]);
        }
        assert_eq!(pids(&sandbox), before);
        job.signal(Signal::TERM);
        job.finish().assert_cause(143, &["SIGTERM"]);
    }
}

#[test]
fn a_layout_that_fails_is_undone_and_a_second_resize_waits_its_turn() {
    let sandbox = Sandbox::new();
    let script = format!(
        "if [ $WORLD_SIZE = 3 ]; then
             echo >trying; until [ -e fail ]; do sleep 0.01; done; exit 7
         fi
         podrun internal {ENDLESS} {SAVING}; sleep 9; echo >went_on"
    );
    sandbox.write("train.sh", &script);
    let job = start(&sandbox, "exec podrun run -n 2 sh train.sh");
    let first = sandbox.start("podrun resize last -n 3");
    sandbox.await_files(["trying"]);
    resize(&sandbox, "-n 1").assert_refused(1, &["another resize"]);
    sandbox.write("fail", "");
    first.finish().assert_cause(1, &["is back on -n 2", "exited with code 7"]);
    assert_eq!(pids(&sandbox).len(), 2);
    let stopped = stop(job);

    let record = sandbox.run("podrun status last --json").json();
    let undone = &record["resizes"][0];
    assert!(stopped.stderr.contains(&format!("resuming after step {},", undone["step"])));
    assert!(undone["failure"].is_string() && record["restarts"] == 0, "{record}");
    assert!(!sandbox.path("went_on").exists());
}

#[test]
fn a_job_that_is_recovering_is_not_resized() {
    let sandbox = Sandbox::new();
    let job = start(&sandbox, &format!("exec podrun {ENDLESS} {SAVING} -n 3"));
    sandbox.await_status(|status| status["live"]["instances"][0]["step"].as_u64() > Some(5));
    let all: Vec<_> = pids(&sandbox).iter().map(|one| pid(&one.to_string())).collect();
    // The survivors cannot save while one of them stands still.
    kill_process(all[1], Signal::STOP).unwrap();
    kill_process(all[2], Signal::KILL).unwrap();
    eventually(|| pids(&sandbox).len() == 2);
    resize(&sandbox, "-n 1").assert_refused(1, &["is recovering"]);
    kill_process(all[1], Signal::CONT).unwrap();
    job.finish().assert_cause(137, &["instance 2"]);
}
