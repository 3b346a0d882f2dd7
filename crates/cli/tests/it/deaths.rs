//! One cause for a failed job, and no process left of any job.

use std::time::{Duration, Instant};

use rustix::process::{Signal, kill_process, kill_process_group};

use crate::sandbox::{Running, Sandbox, eventually, pid, run};

/// Each instance starts a worker, a daemon in its own session, and one that ignores SIGTERM.
const FAMILY: &str = "sleep 999 &
    (setsid sh -c 'sleep 999 & sleep 999' &)
    setsid sh -c \"trap '' TERM; echo $PPID >up.$RANK; sleep 999\" &
    until [ -s up.0 ] && [ -s up.1 ]; do sleep 0.01; done";

/// Returns the launcher, and the agent's id.
fn start_family(sandbox: &Sandbox, before: &str) -> (Running, String) {
    sandbox.write("job", &format!("{FAMILY}\nwait"));
    let job = sandbox.start(&format!("{before}\nexec podrun run -n 2 sh job"));
    let [agent, _] = sandbox.await_files(["up.0", "up.1"]);
    assert!(sandbox.processes().len() >= 10);
    (job, agent)
}

#[test]
fn one_failure_ends_the_job_and_is_shown_last_even_if_its_output_was_hidden() {
    let job = run("podrun run -n 4 --output-from 0 sh -c '[ $RANK = 2 ] || exec sleep 999
            seq 100 >&2; echo the reason >&2; exit 7'");
    job.assert_cause(7, &["instance 2 on host ", "exited with code 7"]);
    assert!(
        job.stderr.contains("  | 100\n  | the reason\n") && !job.stderr.contains("| 50\n"),
        "{job:?}"
    );
}

#[test]
fn a_signal_that_kills_an_instance_is_named() {
    for (signal, code, words) in [("SEGV", 139, "segmentation fault"), ("KILL", 137, "SIGKILL")] {
        let line = format!(
            "ulimit -c 0; podrun run -n 2 sh -c '[ $RANK = 0 ] && exec sleep 999; kill -{signal} $$'"
        );
        run(&line).assert_cause(code, &["instance 1 ", words]);
    }
}

#[test]
fn seven_that_die_of_a_reset_connection_first_are_not_the_cause() {
    let job = run("mkfifo link; podrun run -n 8 sh -c 'if [ $RANK = 5 ]; then
                exec 3<>link; echo ValueError: bad batch >&2
                until [ $(ls | grep -c ^up) = 7 ]; do sleep 0.01; done
                exec 3>&-; sleep 0.2; exit 3
            fi
            exec <link; touch up.$RANK; cat; echo Connection reset by peer >&2; exit 1'");
    job.assert_cause(3, &["instance 5 "]);
    assert!(job.stderr.contains("  | ValueError: bad batch\n"), "{job:?}");
}

#[test]
fn the_one_that_raised_is_the_cause_however_slowly_it_exits() {
    // The first has written its error, and the second is the only one left.
    for (count, before, after) in [(3, "echo ValueError: bad >&2", ":"), (2, ":", "echo bad >&2")] {
        let job = run(&format!(
            "podrun run -n {count} sh -c 'case $RANK in
                0) until [ -e up ]; do sleep 0.01; done; echo Connection reset by peer >&2; exit 8;;
                1) {before}; touch up; until grep -q \"waiting for\" err; do sleep 0.1; done
                   sleep 1; {after}; exit 3;;
                2) exec sleep 999;; esac' 2>err; code=$?; cat err >&2; exit $code"
        ));
        job.assert_cause(3, &["instance 1 "]);
    }
}

#[test]
fn an_instance_that_is_done_early_does_not_end_the_others() {
    let job = run("podrun run -n 2 sh -c '[ $RANK = 0 ] || sleep 0.3; echo done'");
    assert_eq!(job.sorted_lines(), ["[0] done", "[1] done"]);
}

#[test]
fn nothing_outlives_a_job_that_succeeds_or_fails() {
    for (ending, code) in [("exit 0", 0), ("[ $RANK = 1 ] && exit 4; trap '' TERM; wait", 4)] {
        let sandbox = Sandbox::new();
        sandbox.write("job", &format!("{FAMILY}\n{ending}"));
        assert_eq!(sandbox.run("podrun run -n 2 sh job").code, code);
    }
}

#[test]
fn a_failure_ends_the_others_even_while_nobody_reads_our_output() {
    let sandbox = Sandbox::new();
    let job = sandbox.start(
        "podrun run -n 2 bash -c 'if [ $RANK = 0 ]; then trap \"echo >ended; exit\" TERM; yes & echo >up; wait; fi
            until [ -e up ]; do sleep 0.01; done; sleep 0.3; exit 6' |
         (until [ -e ended ]; do sleep 0.01; done; cat >/dev/null)",
    );
    job.finish().assert_cause(6, &["instance 1 "]);
}

#[test]
fn nothing_lives_two_seconds_after_sigkill_of_the_launcher_or_of_its_process_group() {
    for kill in [kill_process, kill_process_group] {
        let sandbox = Sandbox::new();
        let (job, _) = start_family(&sandbox, "");
        kill(job.pid(), Signal::KILL).unwrap();
        let start = Instant::now();
        eventually(|| sandbox.processes().is_empty());
        assert!(start.elapsed() < Duration::from_secs(2));
        assert_eq!(job.finish().code, -9);
    }
}

#[test]
fn a_stopped_agent_still_cleans_up_after_the_launcher() {
    let sandbox = Sandbox::new();
    let (job, agent) = start_family(&sandbox, "");
    kill_process(pid(&agent), Signal::STOP).unwrap();
    job.signal(Signal::KILL);
    eventually(|| sandbox.processes().is_empty());
}

#[test]
fn after_sigkill_of_the_agent_the_launcher_ends_the_job_and_nothing_else() {
    let sandbox = Sandbox::new();
    let (job, agent) = start_family(&sandbox, "sleep 999 >/dev/null 2>&1 & echo $! >bystander");
    kill_process(pid(&agent), Signal::KILL).unwrap();
    job.finish().assert_cause(137, &["the agent on host ", "SIGKILL"]);
    assert_eq!(sandbox.processes(), [pid(sandbox.read("bystander").trim())]);
}

#[test]
fn instances_die_even_if_launcher_and_agent_are_killed_together() {
    let sandbox = Sandbox::new();
    let job = sandbox.start("exec podrun run -n 2 sh -c 'echo $PPID >up.$RANK; exec sleep 999'");
    let [agent, _] = sandbox.await_files(["up.0", "up.1"]);
    job.signal(Signal::STOP);
    kill_process(pid(&agent), Signal::KILL).unwrap();
    job.signal(Signal::KILL);
    eventually(|| sandbox.processes().is_empty());
}
