//! What a job leaves, and `--detach`, `status`, `logs` and `stop`.

use std::thread;
use std::time::Duration;

use rustix::process::{Signal, kill_process};
use serde_json::json;

use crate::program::sandbox_with;
use crate::sandbox::{Sandbox, eventually, pid, run};

#[test]
fn a_record_has_the_command_layout_commit_and_outcome() {
    let sandbox = Sandbox::new();
    let commit = sandbox.run(
        "git init -q own; cd own; git -c user.name=a -c user.email=a@localhost commit -q --allow-empty -m a
        git pack-refs --all; git worktree add -q -b other ../tree; git rev-parse HEAD",
    );
    for folder in ["own", "tree"] {
        sandbox.run(&format!("cd {folder}; podrun run -n 2 -r 3 sh -c 'exit $((RANK * 3))'"));
        let status = sandbox.run("podrun status last --json").json();
        assert_eq!(status["git_commit"], commit.sorted_lines()[0]);
        assert_eq!(status["command"], json!(["sh", "-c", "exit $((RANK * 3))"]));
        assert_eq!(
            (&status["layout"]["replicas"], &status["ending"]["code"]),
            (&json!(3), &json!(3))
        );
        assert_eq!((&status["version"], &status["state"]), (&json!(2), &json!("failed")));
        assert_eq!(status["versions"]["podrun"], env!("CARGO_PKG_VERSION"));
        assert!(status["started"].as_str() <= status["ending"]["ended"].as_str());
    }
    let list = sandbox.run("podrun status").stdout;
    assert_eq!(list.matches("failed").count(), 2, "{list}");
}

#[test]
fn it_splits_each_instances_time_and_keeps_the_metrics() {
    let sandbox = sandbox_with(|job| {
        let pause = || thread::sleep(Duration::from_millis(500));
        job.barrier()?;
        if job.instance().0 == 0 {
            job.loading(pause);
            pause();
        }
        job.barrier()?;
        job.report(&[("loss", f64::NAN), ("accuracy", 0.5)])
    });
    sandbox.run("podrun run -n 2 instance");
    let status = sandbox.run("podrun status last --json").json();
    let secs = |instance: usize, name| status["instances"][instance][name].as_f64().unwrap();
    assert!(secs(0, "data_secs") >= 0.5 && secs(0, "compute_secs") >= 0.5, "{status}");
    assert!(secs(1, "waiting_secs") > secs(1, "compute_secs") && secs(1, "data_secs") == 0.0);
    assert_eq!(status["metrics"], json!({ "accuracy": 0.5, "loss": null }));
    assert_eq!(sandbox.run("cat home/runs/*/metrics.jsonl").json()["metrics"], status["metrics"]);
}

#[test]
fn only_its_owner_can_read_it_and_it_has_no_secrets() {
    let sandbox = Sandbox::new();
    let job = sandbox.run(
        "umask 0; HF_TOKEN=s3cret-one podrun run -x DB_PASSWORD=s3cret-two -x PLAIN=s3cret-unsaid \\
            sh -c 'echo $HF_TOKEN $DB_PASSWORD \"$@\" >&2; exit 1' sh --api-key s3cret-three",
    );
    assert!(job.stderr.contains("s3cret-one s3cret-two --api-key s3cret-three"));
    assert_eq!(sandbox.run("grep -r s3cret home; find home/runs -perm /077").stdout, "");
    let log = sandbox.run("podrun logs").stdout;
    assert!(log.starts_with("[0] [hidden] [hidden] --api-key [hidden]\n"), "{log}");
}

#[test]
fn the_log_has_hidden_instances_and_the_cause_and_stays_small() {
    let sandbox = Sandbox::new();
    sandbox.run(
        "podrun run -n 2 --output-from 0 sh -c '[ $RANK = 0 ] && exit
            seq 4000000; printf \"1%%\\r2%%\\r\\nlast\"; exit 1'",
    );
    let log = sandbox.run("podrun logs last");
    assert!(log.stderr.contains("only its newest lines"));
    assert!((4 << 20..9 << 20).contains(&log.stdout.len()));
    assert!(log.stdout.contains("[1] 4000000\n[1] 2%\n[1] last\npodrun: the last stdout"));
    assert!(log.stdout.ends_with("exited with code 1\n"));

    // The log has been rotated into two files, but no line is lost.
    sandbox.run("podrun run seq 600000");
    let log = sandbox.run("podrun logs last");
    assert_eq!((log.stdout.lines().count(), &*log.stderr), (600_000, ""));
}

#[test]
fn old_records_make_room_and_other_files_stay() {
    let sandbox = Sandbox::new();
    let job = sandbox.run(
        "mkdir -p home/runs; cd home/runs; mkdir notes $(seq -f 20200101-00%04g-000 1100)
        podrun run true; ls | wc -l; ls | head -1; ls | tail -1",
    );
    assert_eq!(job.stdout, "1001\n20200101-000102-000\nnotes\n");
}

#[test]
fn a_state_directory_that_is_read_only_or_full_costs_one_warning() {
    let full = "unshare -rm sh -c 'mount -t tmpfs -o size=64k none home; \"$@\"' sh";
    for before in ["mkdir -m 500 home;", &format!("mkdir home; {full}")] {
        let job = run(&format!("{before} podrun run --no-tags seq 100000"));
        assert!(job.code == 0 && job.stdout.ends_with("\n100000\n"), "{}", job.stderr);
        assert!(
            job.stderr.starts_with("podrun: warning: cannot record this job"),
            "{}",
            job.stderr
        );
        assert_eq!(job.stderr.lines().count(), 1);
    }
}

#[test]
fn a_detached_job_outlives_its_login_and_is_followed_and_stopped() {
    let sandbox = Sandbox::new();
    let login = sandbox.start(
        "podrun run --detach -n 2 sh -c 'trap \"echo bye; exit\" TERM; echo hello; echo >up.$RANK
            sleep 999 & wait'; kill -HUP 0",
    );
    let name = login.finish().stdout.trim().to_owned();
    sandbox.await_files(["up.0", "up.1"]);
    let follower = sandbox.start(&format!("podrun logs -f {}", &name[9..]));
    sandbox.await_status(|status| status["state"] == "running" && status["id"] == *name);
    let stopped = sandbox.start(&format!("podrun stop {name}")).finish();
    assert_eq!(stopped.stdout, format!("{name} has ended: the job was stopped by SIGTERM\n"));
    let log = follower.finish();
    assert_eq!(log.sorted_lines()[..4], ["[0] bye", "[0] hello", "[1] bye", "[1] hello"]);
    eventually(|| sandbox.processes().is_empty());
}

#[test]
fn a_job_whose_launcher_was_killed_is_lost() {
    let sandbox = Sandbox::new();
    sandbox.start("podrun run --detach sleep 999").finish();
    let status = sandbox.await_status(|status| status["state"] == "running");
    kill_process(pid(&status["pid"].to_string()), Signal::KILL).unwrap();
    eventually(|| sandbox.processes().is_empty());
    sandbox.await_status(|status| status["state"] == "lost");
    assert!(sandbox.run("podrun stop last").stdout.ends_with("its launcher was killed\n"));
}

#[test]
fn bad_input_is_refused_before_a_job_detaches() {
    run("podrun run --detach no-such-program").assert_refused(127, &["no-such-program"]);
    run("podrun run --detach --no-tags true").assert_refused(2, &["cannot be used with"]);
    run("podrun logs ../x").assert_refused(2, &["there is no job \"../x\""]);
    run("podrun run true; podrun run true; podrun stop 20").assert_refused(2, &["fits 2 jobs"]);
}
