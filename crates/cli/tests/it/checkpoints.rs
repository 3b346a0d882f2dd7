//! Checkpoints: resuming on any layout, agreeing on a last step, and surviving damage.

use std::fs;

use podrun::{CheckpointOptions, Checkpoints, Every, State};
use rustix::process::{Signal, kill_process};

use crate::program::sandbox_with;
use crate::sandbox::{Running, Sandbox, eventually, pid, run};

/// This run is so long that it never ends before a test interrupts it.
const ENDLESS: &str = "podrun demo --epochs 100000 --checkpoint-dir saved --checkpoint-every 7";
/// This run has 69 steps.
pub const SHORT: &str = "podrun demo --epochs 3 --checkpoint-dir saved --checkpoint-every 20";

pub fn steps(sandbox: &Sandbox, folder: &str) -> Vec<u64> {
    let names = fs::read_dir(sandbox.path(folder)).into_iter().flatten().flatten();
    let step =
        |entry: fs::DirEntry| entry.file_name().to_str()?.strip_prefix("step-")?.parse().ok();
    let mut steps: Vec<_> = names.filter_map(step).collect();
    steps.sort_unstable();
    steps
}

/// Returns once it has saved.
fn start_endless(sandbox: &Sandbox, options: &str) -> Running {
    let before = steps(sandbox, "saved").pop();
    let job = sandbox.start(&format!("exec {ENDLESS} {options}"));
    eventually(|| steps(sandbox, "saved").pop() > before);
    job
}

/// A sum that depends on the order of its terms, by steps of 12 micro-batches. It dies after the
/// step in `DIE`, once the step before is saved.
fn train(job: &podrun::Job, directory: &str, options: CheckpointOptions) -> podrun::Result<()> {
    let order = podrun::DataOrder::new(100, podrun::BatchSize { global: 24, micro: 2 }, 1)?;
    let mut sums = job.gradient_sums::<f32>(&[1], 12, podrun::Accumulation::Exact)?;
    let options = options.every(Every::Steps(1)).data_order(&order);
    let (mut checkpoints, saved) = Checkpoints::open(job, directory, options)?;
    let mut weight = saved.map_or(Ok(vec![0.5]), |state| state.tensor::<f32>("weight", &[1]))?[0];
    let state = |weight: f32| {
        let mut state = State::new();
        state.set_tensor("weight", &[1], &[weight]).map(|()| state)
    };
    for number in checkpoints.step()..12 {
        let batch = order.batch(number);
        let step = sums.begin(batch.num_micro_batches())?;
        job.for_each_micro_batch(batch.num_micro_batches(), |_, index| {
            let terms = batch.samples(index).map(|sample| (sample as f32 * weight).sin() * 1e3);
            step.contribute(index, 0, Some(&[terms.sum()]))
        })?;
        weight = step.finish()?.get(0).unwrap()[0].sin();
        checkpoints.after_step(|| state(weight))?;
        if std::env::var("DIE").is_ok_and(|last| last == checkpoints.step().to_string()) {
            job.barrier()?;
            kill_process(rustix::process::getpid(), Signal::KILL).unwrap();
        }
    }
    checkpoints.save(|| state(weight))?;
    eprintln!("weight={weight:?}");
    Ok(())
}

fn weight(stderr: &str) -> &str {
    stderr.lines().find_map(|line| Some(line.split_once("weight=")?.1)).expect(stderr)
}

#[test]
fn killed_in_mid_epoch_on_one_layout_after_another_it_ends_with_the_unbroken_bits() {
    let sandbox = sandbox_with(|job| train(&job, "saved", CheckpointOptions::default()));
    let unbroken = sandbox.run("podrun run instance; rm -r saved");
    for (layout, last) in [("-n 3 -r 3", 3), ("-n 2 -r 4", 8)] {
        sandbox.run(&format!("DIE={last} podrun run {layout} instance")).assert_cause(137, &[]);
        assert!([last - 1, last].contains(steps(&sandbox, "saved").last().unwrap()));
    }
    let resumed = sandbox.run("podrun run instance");
    assert!(resumed.stderr.contains("resuming after step") && !resumed.stderr.contains("warning"));
    assert_eq!(weight(&resumed.stderr), weight(&unbroken.stderr));
    assert_eq!(steps(&sandbox, "saved"), [10, 11, 12]);
}

#[test]
fn where_instances_share_no_directory_and_the_first_is_lost_another_copy_is_broadcast() {
    let sandbox = sandbox_with(|job| {
        let options = CheckpointOptions::default().on_all_instances(true).keep(1);
        train(&job, &format!("host{}", job.instance()), options)
    });
    let unbroken = sandbox.run("podrun run instance; rm -r host0");
    sandbox.run("DIE=6 podrun run -n 2 instance; rm -r host0");
    let resumed = sandbox.run("podrun run -n 3 instance");
    assert!(resumed.stderr.contains("/host1/rank1/step-00000000"), "{resumed:?}");
    assert_eq!(weight(&resumed.stderr), weight(&unbroken.stderr));
    assert_eq!(steps(&sandbox, "host2/rank2"), [12]);
}

#[test]
fn restarts_resume_by_themselves() {
    let sandbox = sandbox_with(|job| train(&job, "saved", CheckpointOptions::default()));
    let unbroken = sandbox.run("podrun run instance; rm -r saved");
    let job = sandbox.run(
        "podrun run -n 3 --restarts 2 sh -c 'DIE=$((4 + 5 * TORCHELASTIC_RESTART_COUNT)) instance'",
    );
    // The tag is part of the match, since a failure's report may quote the line again.
    let resumes = job.stderr.matches("[0] podrun: resuming after").count();
    assert_eq!((job.code, resumes), (0, 2), "{job:?}");
    assert_eq!(weight(&job.stderr), weight(&unbroken.stderr));
}

#[test]
fn signals_and_the_time_limit_lead_to_one_last_step_that_is_saved() {
    let sandbox = Sandbox::new();
    let saved = || format!("step {}", steps(&sandbox, "saved").last().unwrap());
    for signal in [Signal::INT, Signal::TERM, Signal::USR1] {
        let job = start_endless(&sandbox, "-n 3");
        job.signal(signal);
        let finished = job.finish();
        finished.assert_cause(128 + signal.as_raw(), &[&format!("; {} is saved", saved())]);
    }
    let finished = sandbox.run(&format!("{ENDLESS} --time-limit 3"));
    finished.assert_cause(124, &[&format!("time limit; {} is saved", saved())]);

    let job = start_endless(&sandbox, "-n 3");
    let status = sandbox.await_status(|status| status["live"]["instances"][2].is_object());
    kill_process(pid(&status["live"]["instances"][2]["pid"].to_string()), Signal::TERM).unwrap();
    let finished = job.finish();
    finished.assert_cause(143, &[&format!("stopped after {}, which is saved", saved())]);
}

#[test]
fn a_launch_script_does_not_go_on_to_its_next_program_after_the_stop() {
    let sandbox = Sandbox::new();
    let program = ENDLESS.replace("podrun demo", "podrun internal demo");
    let job =
        sandbox.start(&format!("exec podrun run -n 2 sh -c '{program}; sleep 2; touch next'"));
    eventually(|| !steps(&sandbox, "saved").is_empty());
    job.signal(Signal::TERM);
    job.finish().assert_cause(143, &["is saved"]);
    assert!(!sandbox.path("next").exists());
}

#[test]
fn after_a_peers_death_before_any_step_the_others_just_end() {
    let sandbox = sandbox_with(|job| {
        let _checkpoints = Checkpoints::open(&job, "saved", CheckpointOptions::default())?;
        job.barrier()?;
        assert_eq!(job.instance().0, 0);
        loop {
            std::thread::park();
        }
    });
    sandbox.run("podrun run -n 2 --grace 999 instance").assert_cause(101, &["instance 1 "]);
}

#[test]
fn a_damaged_newest_one_is_passed_over_with_a_warning_and_is_not_deleted() {
    let unbroken = run(SHORT).stdout;
    for damage in [
        "truncate -s -1 tensors-*",
        "printf x | dd of=$(echo tensors-*) bs=1 seek=999 conv=notrunc",
        "printf x | dd of=$(echo tensors-*) bs=1 seek=20 conv=notrunc",
        "sed -i 's/\"step\":69/\"step\":68/' manifest.json",
        "truncate -s 20 manifest.json",
        "rm tensors-*",
    ] {
        let sandbox = Sandbox::new();
        sandbox.run(&format!("{SHORT}; cd saved/step-*69; {damage}; cp -r . ../../as-damaged"));
        let resumed = sandbox.run(&format!("{SHORT} -n 3"));
        assert_eq!(resumed.stdout, unbroken);
        assert_eq!(resumed.stderr.matches("step-000000069 is damaged").count(), 1, "{resumed:?}");
        assert!(resumed.stderr.contains("resuming after step 60"));
        assert_eq!(sandbox.run("diff -r as-damaged saved/*.damaged-1").code, 0);
    }
}

#[test]
fn with_no_whole_one_it_does_not_start_over_in_silence() {
    let job = run(&format!("{SHORT}; truncate -s 9 saved/*/manifest.json; {SHORT}"));
    assert!(job.code == 1 && job.stderr.contains("saved is whole; to start over"), "{job:?}");
}

#[test]
fn one_of_a_newer_format_is_refused_and_not_passed_over() {
    let sandbox = Sandbox::new();
    sandbox.run(SHORT);
    let name = "saved/step-000000069/manifest.json";
    let content = r#"{"version":3}"#;
    let hash = blake3::hash(content.as_bytes());
    sandbox.write(name, &format!(r#"{{"blake3":"{hash}","content":{content}}}"#));
    let job = sandbox.run(SHORT);
    assert!(job.code == 1 && job.stderr.contains("it has format 3"), "{job:?}");
}

#[test]
fn a_full_disk_is_an_error_and_the_last_good_one_stays_whole() {
    let job = run(&format!(
        "mkdir saved; unshare -rm sh -c 'mount -t tmpfs -o size=1000k none saved; head -c 800k /dev/zero >saved/.ballast
            {SHORT}; echo $?; ls saved; rm saved/.ballast; {SHORT}'"
    ));
    assert_eq!(job.stdout, format!("1\nstep-000000020\nstep-000000040\n{}", run(SHORT).stdout));
    assert!(job.stderr.contains("cannot save step 60") && job.stderr.contains("No space left"));
    assert!(job.stderr.contains("resuming after step 40"), "{job:?}");
}

#[test]
fn a_second_job_in_the_directory_is_refused() {
    let sandbox = Sandbox::new();
    let first = start_endless(&sandbox, "-n 1");
    let second = sandbox.start(SHORT).finish();
    assert!(second.code == 1 && second.stderr.contains("another job is using it"), "{second:?}");
    first.signal(Signal::TERM);
    first.finish().assert_cause(143, &["is saved"]);
}

#[test]
fn a_resume_that_breaks_the_promise_says_what_differs() {
    let job = run(&format!("{SHORT}; {SHORT} --seed 5 --threads-per-replica 2"));
    assert!(
        job.stderr.contains("seed was 0, and is 5; threads per replica was 1, and is 2\n"),
        "{job:?}"
    );
}
