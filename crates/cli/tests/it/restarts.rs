//! `--restarts` and `--time-limit`.

use std::env;

use rustix::process::{Signal, getpid, kill_process};

use crate::program::{launch, sandbox_with};
use crate::sandbox::{Sandbox, eventually, run};

#[test]
fn a_job_starts_again_with_growing_pauses_until_it_succeeds() {
    let sandbox = Sandbox::new();
    let job = sandbox.run(
        "podrun run -n 2 --restarts 5 sh -c '[ $RANK = 0 -o $TORCHELASTIC_RESTART_COUNT = 2 ]'",
    );
    assert!(job.code == 0 && !job.stderr.contains("error"), "{job:?}");
    let notes = ["code 1; restart 1 of 5 in 250ms\n", "code 1; restart 2 of 5 in 500ms\n"];
    assert!(notes.iter().all(|note| job.stderr.contains(note)), "{job:?}");
    assert_eq!(sandbox.run("podrun status last --json").json()["restarts"], 2);
}

#[test]
fn when_they_are_used_up_there_is_one_cause() {
    let job = run("podrun run --restarts 1 sh -c 'echo try; exit 3'");
    job.assert_cause(3, &["instance 0 "]);
    assert_eq!(job.stdout, "[0] try\n[0] try\n");
}

#[test]
fn it_gives_up_when_the_same_step_fails_in_the_same_way_twice() {
    let job = launch("podrun run -n 2 --restarts 50 instance", |job| {
        let mut sums = job.gradient_sums::<f32>(&[], 1, podrun::Accumulation::Exact)?;
        (0..3).try_for_each(|_| sums.begin(1)?.finish().map(drop))?;
        assert_eq!(job.instance().0, 0);
        job.barrier()
    });
    job.assert_cause(101, &["instance 1 "]);
    assert_eq!(job.stderr.matches("; restart ").count(), 1);
    assert!(job.stderr.contains("failed in the same way twice after step 3"), "{job:?}");
}

#[test]
fn a_restart_is_planned_on_what_is_free_by_then() {
    let [first, second] = crate::sandbox::two_cores();
    let job = run(&format!(
        "LAUNCHER=$$ exec taskset -c {first},{second} podrun run -n auto --restarts 1 sh -c '
            [ $WORLD_SIZE = 1 ] && exec echo alone
            taskset -apc {first} $LAUNCHER >/dev/null; exit 1'"
    ));
    assert_eq!(job.sorted_lines(), ["[0] alone"]);
}

#[test]
fn what_a_restart_cannot_mend_is_not_restarted() {
    run("podrun run --restarts 3 no-such-program").assert_refused(127, &["no-such-program"]);
    run("podrun run --restarts 3 --time-limit 0.2 sleep 999").assert_refused(124, &["time limit"]);
    let sandbox = Sandbox::new();
    let job = sandbox.start("exec podrun run --restarts 999 false 2>err");
    eventually(|| sandbox.read("err").contains("restart 2 of"));
    job.signal(Signal::TERM);
    assert_eq!(job.finish().code, 143);
}

#[test]
fn kills_from_outside_and_failures_with_no_step_counted_are_no_reason_to_give_up() {
    let sandbox = sandbox_with(|job| {
        let is_killed = env::var_os("KILL").is_some();
        let mut sums = job.gradient_sums::<f32>(&[], 1, podrun::Accumulation::Exact)?;
        (0..usize::from(is_killed)).try_for_each(|_| sums.begin(1)?.finish().map(drop))?;
        match (env::var("TORCHELASTIC_RESTART_COUNT").unwrap() == "3", is_killed) {
            (true, _) => {}
            (false, true) => kill_process(getpid(), Signal::KILL).unwrap(),
            (false, false) => std::process::exit(3),
        }
        Ok(())
    });
    for setting in ["", "KILL=1"] {
        let job = sandbox.run(&format!("{setting} podrun run --restarts 10 instance"));
        assert_eq!((job.code, job.stderr.matches("; restart ").count()), (0, 3), "{job:?}");
    }
}
