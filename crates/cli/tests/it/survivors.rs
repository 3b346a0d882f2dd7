//! When a process of a job dies or hangs, the instances that are left save the last whole step.

use rustix::process::{Signal, kill_process};

use crate::checkpoints::steps;
use crate::sandbox::{Running, Sandbox, eventually, pid, run};

/// It saves only at its end.
const DEMO: &str = "podrun demo --checkpoint-dir saved --checkpoint-every 99999999";

/// Returns once the job is past a step, with that step and the instances' processes.
fn start(sandbox: &Sandbox, options: &str) -> (Running, u64, serde_json::Value) {
    let job = sandbox.start(&format!("exec {DEMO} -n 3 {options}"));
    let step = |status: &serde_json::Value| status["live"]["instances"][2]["step"].as_u64();
    let status = sandbox.await_status(|status| step(status) > Some(3));
    (job, step(&status).unwrap(), status["live"]["instances"].clone())
}

#[test]
fn whichever_instance_dies_or_hangs_the_others_save() {
    for (victim, signal, code) in
        [(0, Signal::KILL, 137), (2, Signal::KILL, 137), (1, Signal::STOP, 124)]
    {
        let sandbox = Sandbox::new();
        let (job, step, instances) = start(&sandbox, "--epochs 100000 --stall-timeout 2");
        kill_process(pid(&instances[victim]["pid"].to_string()), signal).unwrap();
        let finished = job.finish();
        finished.assert_cause(code, &[&format!("instance {victim} ")]);
        let [saved] = steps(&sandbox, "saved")[..] else { panic!("{finished:?}") };
        let line = format!("podrun: the other instances have saved step {saved}\n");
        assert!(saved + 1 >= step && finished.stderr.contains(&line), "{finished:?}");
    }
}

#[test]
fn when_the_launcher_dies_the_instances_save_and_nothing_outlives_that() {
    let sandbox = Sandbox::new();
    let (job, step, _) = start(&sandbox, "--epochs 100000");
    job.signal(Signal::KILL);
    job.finish();
    eventually(|| sandbox.processes().is_empty());
    assert!(matches!(steps(&sandbox, "saved")[..], [saved] if saved >= step));
}

#[test]
fn a_restart_does_at_most_one_step_again_and_the_record_says_so() {
    let sandbox = Sandbox::new();
    let (job, _, instances) = start(&sandbox, "--epochs 300 --restarts 1");
    kill_process(pid(&instances[0]["pid"].to_string()), Signal::KILL).unwrap();
    assert_eq!(job.finish().stdout, run("podrun demo --epochs 300").stdout);
    let status = sandbox.await_status(|status| status["ending"].is_object());
    let recovery = &status["recoveries"][0];
    assert!(recovery["steps_again"].as_u64().unwrap() <= 1, "{recovery}");
    assert!(recovery["secs"].is_number() && recovery["is_in_place"] == false, "{recovery}");
}
