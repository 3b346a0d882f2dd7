//! What checkpoints do to a directory: whose files go, what a failed read means, and who may write.

use std::path::Path;
use std::{env, fs};

use podrun::{CheckpointOptions, Checkpoints, Error, Every, State};
use rustix::process::{Signal, getpid, kill_process};

use crate::checkpoints::{SHORT, steps};
use crate::program::sandbox_with;
use crate::sandbox::{Sandbox, eventually, run};

const MIB: usize = 1 << 20;

fn state_of(elements: &[u8]) -> podrun::Result<State> {
    let mut state = State::new();
    state.set_tensor("bytes", &[elements.len()], elements).map(|()| state)
}

fn every_step() -> CheckpointOptions {
    CheckpointOptions::default().every(Every::Steps(1))
}

fn number(variable: &str) -> u64 {
    env::var(variable).unwrap().parse().unwrap()
}

#[test]
fn retention_leaves_the_users_folders_and_files_and_does_not_count_them() {
    let sandbox = sandbox_with(|job| {
        let (mut checkpoints, _) = Checkpoints::open(&job, "saved", every_step().keep(1))?;
        eprintln!("from {}", checkpoints.step());
        (0..4).try_for_each(|_| checkpoints.after_step(|| state_of(&[1])))
    });
    let exports =
        "step-2 step-500 step-000000003 step-000000004 step-000000900 rank1/step-000000900";
    sandbox.run(&format!(
        "for name in {exports}; do mkdir -p saved/$name; echo mine >saved/$name/model.bin; done
         echo '{{\"mine\": 1}}' >saved/step-000000900/manifest.json
         podrun run instance; echo mine >saved/step-0000000004/notes"
    ));
    let second = sandbox.run("podrun run instance");
    assert_eq!((second.code, second.stderr.lines().last()), (0, Some("[0] from 4")), "{second:?}");
    for name in exports.split(' ') {
        assert_eq!(sandbox.read(&format!("saved/{name}/model.bin")), "mine\n");
    }
    assert_eq!(sandbox.read("saved/step-0000000004/notes"), "mine\n");
    let ours = sandbox.run("find saved -name 'tensors*' -printf '%h\\n'").stdout;
    assert_eq!(ours, "saved/step-000000008\n");
}

#[test]
fn another_runs_directory_below_ours_is_no_copy_whatever_its_name() {
    for name in ["rank8", "ranking"] {
        let other = SHORT.replace("saved", &format!("saved/{name}"));
        let job = run(&format!(
            "{other} --seed 1 >/dev/null 2>&1; truncate -s 20 saved/{name}/*69/manifest.json
             cp -r saved/{name} before; {SHORT}; diff -r before saved/{name}"
        ));
        assert!(job.code == 0 && !job.stderr.contains("step-"), "{job:?}");
        assert_eq!(job.stdout, run(SHORT).stdout);
    }
}

#[test]
fn a_released_checkpoint_is_resumed_and_retained_like_any_other() {
    let sandbox = Sandbox::new();
    let stored = "../../tests/released/stored/checkpoints/demo/step-000000046";
    sandbox.run("mkdir -p saved/step-000000046; touch saved/.lock");
    for name in ["manifest.json", "tensors.safetensors"] {
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join(stored).join(name);
        fs::copy(source, sandbox.path("saved/step-000000046").join(name)).unwrap();
    }
    assert!(sandbox.run(SHORT).stderr.contains("resuming after step 46"));
    assert_eq!(steps(&sandbox, "saved"), [46, 60, 69]);
    sandbox.run(&SHORT.replace("--epochs 3", "--epochs 4"));
    assert_eq!(steps(&sandbox, "saved"), [69, 80, 92]);
}

#[test]
fn a_read_that_fails_is_an_error_with_its_cause_and_changes_nothing() {
    let sandbox = Sandbox::new();
    sandbox.run(SHORT);
    for path in ["saved", "saved/*69", "saved/*69/manifest.json", "saved/*69/tensors-*"] {
        let job = sandbox
            .run(&format!("chmod 200 {path}; [ {path} = saved ] && chmod 300 saved; {SHORT}"));
        job.assert_cause(1, &[]);
        assert!(
            job.stderr.contains("Permission denied") && !job.stderr.contains("damaged"),
            "{job:?}"
        );
        sandbox.run(&format!("chmod 700 {path}"));
        assert_eq!(steps(&sandbox, "saved"), [40, 60, 69]);
    }
}

#[test]
fn checkpoints_whose_files_were_purged_are_no_reason_to_start_over() {
    let job = run(&format!("{SHORT}; find saved -type f -delete; {SHORT}"));
    assert!(job.code == 1 && job.stderr.contains("saved is whole; to start over"), "{job:?}");
}

#[test]
fn a_last_write_that_fails_with_nobody_waiting_for_it_fails_the_job() {
    let sandbox = sandbox_with(|job| {
        let (mut checkpoints, _) = Checkpoints::open(&job, "saved", every_step())?;
        fs::remove_dir_all("saved").unwrap();
        checkpoints.after_step(|| state_of(&[1]))?;
        drop(checkpoints);
        fs::write("exported", "").unwrap();
        Ok(())
    });
    sandbox.run("podrun run instance").assert_cause(1, &["cannot save step 1 "]);
    assert!(sandbox.path("exported").exists());
}

#[test]
fn start_from_takes_a_steps_own_folder_and_refuses_a_path_without_checkpoints() {
    let sandbox = sandbox_with(|job| {
        let options = CheckpointOptions::default().start_from(env::var("FROM").unwrap());
        Checkpoints::open(&job, "new", options).map(drop)
    });
    sandbox.run(&format!("{SHORT}; mkdir empty"));
    for (path, code, words) in [
        ("savde", 5, "savde is no directory"),
        ("empty", 5, "empty has no checkpoint to start from"),
        ("saved/step-000000060", 0, "resuming after step 60"),
    ] {
        let job = sandbox.run(&format!("FROM={path} podrun run -n 2 instance"));
        assert!(job.code == code && job.stderr.contains(words), "{job:?}");
    }
    let job = sandbox.run(&SHORT.replace("saved", "saved/step-000000060"));
    assert!(job.code == 1 && job.stderr.contains("it is one step's folder"), "{job:?}");
}

#[test]
fn a_restart_that_finds_nothing_of_what_was_saved_does_not_start_over() {
    let sandbox = Sandbox::new();
    let program = SHORT.replace("podrun demo", "podrun internal demo");
    let job =
        sandbox.run(&format!("podrun run --restarts 1 sh -c '{program}; rm -r saved; exit 3'"));
    assert!(job.stderr.contains("this job had saved step 69"), "{job:?}");
    assert_eq!(job.stdout.matches("weights=").count(), 1);
}

#[test]
fn a_save_that_has_begun_is_finished_after_a_peers_death() {
    let sandbox = sandbox_with(|job| {
        let (mut checkpoints, _) = Checkpoints::open(&job, "saved", every_step())?;
        // Instance 0 makes its copy only once the other is dead, and later than the usual grace.
        // Without `after_step`, no survivor is awaited.
        checkpoints.count_step(&mut [])?;
        checkpoints.write(false, || {
            eventually(|| Path::new("dying").exists() && env::var_os("HANG").is_none());
            std::thread::sleep(std::time::Duration::from_secs(2));
            state_of(&[1])
        })?;
        if job.instance().0 == 1 {
            fs::write("dying", "").unwrap();
            kill_process(getpid(), Signal::KILL).unwrap();
        }
        loop {
            std::thread::park();
        }
    });
    let job = sandbox.run("HANG=1 podrun run -n 2 --grace 0.1 instance; rm dying");
    assert!(job.stderr.contains("still being written was given up"), "{job:?}");
    sandbox.run("rm -r saved; podrun run -n 2 instance").assert_cause(137, &["instance 1 "]);
    assert_eq!(steps(&sandbox, "saved"), [1]);
}

#[test]
fn an_older_start_that_wakes_up_changes_nothing() {
    let sandbox = sandbox_with(|job| {
        let generation = number("GENERATION");
        let (mut checkpoints, _) = Checkpoints::open(&job, "saved", every_step().keep(1))?;
        if generation == 0 {
            fs::write("open.0", "\n").unwrap();
            eventually(|| Path::new("open.1").exists());
        }
        checkpoints.after_step(|| state_of(&[generation as u8]))?;
        checkpoints.wait()?;
        fs::write("open.1", "\n").unwrap();
        eventually(|| Path::new("done").exists());
        Ok::<_, Error>(())
    });
    let start = |it| format!(r#"PODRUN_START='{{"job":7,"generation":{it}}}'"#);
    let line = |it| format!("GENERATION={it} podrun run -x {} instance", start(it));
    let older = sandbox.start(&line(0));
    sandbox.await_files(["open.0"]);
    let newer = sandbox.start(&line(1));
    let woken = older.finish();
    assert!(woken.code == 5 && woken.stderr.contains("a later start"), "{woken:?}");
    let late = sandbox.start(&line(0)).finish();
    assert!(late.code == 5 && late.stderr.contains("a later start of this job"), "{late:?}");
    sandbox.write("done", "");
    assert_eq!(newer.finish().code, 0);
    assert!(sandbox.run("tail -c 1 saved/step-000000001/tensors-*").stdout.ends_with('\u{1}'));
}

#[test]
fn a_step_that_is_saved_again_and_again_is_whole_after_any_kill() {
    let sandbox = sandbox_with(|job| {
        let (mut checkpoints, state) = Checkpoints::open(&job, "saved", every_step().keep(1))?;
        let mut count = state.map_or(Ok(0), |state| state.value::<u64>("count"))?;
        let last = fs::read_link("count").map_or(0, |it| it.to_str().unwrap().parse().unwrap());
        assert!(count == last || count == last + 1, "{count} after {last}");
        loop {
            std::os::unix::fs::symlink(count.to_string(), "count.new").ok();
            fs::rename("count.new", "count").unwrap();
            fs::write("pid", format!("{}\n", std::process::id())).unwrap();
            count += 1;
            let mut state = State::new();
            checkpoints.save(|| state.set_value("count", count).map(|()| state))?;
        }
    });
    for _ in 0..30 {
        let job = sandbox.start("podrun run instance; code=$?; rm -f pid count.new; exit $code");
        let mut text = String::new();
        eventually(|| {
            text = sandbox.read("pid");
            text.ends_with('\n')
        });
        kill_process(crate::sandbox::pid(text.trim()), Signal::KILL).unwrap();
        let job = job.finish();
        assert!(job.code == 137 && !job.stderr.contains("damaged"), "{job:?}");
    }
}

#[test]
fn a_temporary_checkpoint_pushes_out_no_other_and_goes_with_the_next() {
    let sandbox = sandbox_with(|job| {
        let (mut checkpoints, _) = Checkpoints::open(&job, "saved", every_step().keep(2))?;
        for kind in env::var("KINDS").unwrap().chars() {
            checkpoints.count_step(&mut [])?;
            checkpoints.write(kind == 't', || state_of(&[1]))?;
        }
        Ok(())
    });
    for (kinds, left) in [("rrt", &[1, 2, 3][..]), ("tt", &[1, 2, 5]), ("r", &[2, 6])] {
        sandbox.run(&format!("KINDS={kinds} podrun run instance"));
        assert_eq!(steps(&sandbox, "saved"), left);
    }
}

#[test]
fn a_temporary_checkpoint_leaves_a_due_save_and_an_agreed_stop_to_the_next_write() {
    let sandbox = sandbox_with(|job| {
        let options = CheckpointOptions::default().every(Every::Steps(2));
        let (mut checkpoints, _) = Checkpoints::open(&job, "saved", options)?;
        assert!(!checkpoints.count_step(&mut [])? && checkpoints.count_step(&mut [])?);
        checkpoints.write(true, || state_of(&[1]))?;
        assert!(checkpoints.count_step(&mut [])?);
        checkpoints.write(false, || state_of(&[1]))?;

        podrun_collective::counters(&job).request_stop(Signal::USR1.as_raw());
        assert!(checkpoints.count_step(&mut [])? && checkpoints.is_stopping());
        checkpoints.write(true, || state_of(&[1]))?;
        assert!(checkpoints.count_step(&mut [])? && checkpoints.is_stopping());
        let stopped = checkpoints.write(false, || state_of(&[1]));
        assert!(matches!(stopped, Err(Error::Stopped { .. })));
        stopped
    });
    let job = sandbox.run("podrun run -n 2 instance");
    assert!(!job.stderr.contains("panicked"), "{job:?}");
    assert_eq!(steps(&sandbox, "saved"), [3, 5]);
}

#[test]
fn a_resume_needs_no_memory_for_a_copy_of_the_state() {
    let sandbox = sandbox_with(|job| {
        // The instances share no directory, so one of them gets the file from the other.
        let directory = format!("host{}", job.instance());
        let (mut checkpoints, state) = Checkpoints::open(&job, directory, every_step())?;
        let mut elements = vec![u8::from(state.is_none()); 100 * MIB];
        let Some(state) = state else { return checkpoints.save(|| state_of(&elements)) };
        state.read_tensor_into("bytes", &[100 * MIB], &mut elements)?;
        assert!(elements.iter().all(|&element| element == 1));
        Ok(())
    });
    let peaks = |line: &str| {
        let status = sandbox.run(&format!("{line} && podrun status last --json")).json();
        let peak = |one: &serde_json::Value| one["peak_memory_bytes"].as_u64().unwrap() as usize;
        status["instances"].as_array().unwrap().iter().map(peak).max().unwrap() / MIB
    };
    assert!(peaks("podrun run instance") > 200);
    assert!((100..150).contains(&peaks("podrun run -n 3 instance")));
}

#[test]
fn the_record_and_the_report_say_why_a_run_is_not_repeatable() {
    let sandbox = Sandbox::new();
    let show = "podrun status last; podrun report last -o page.html; cat page.html";
    assert!(!sandbox.run(&format!("{SHORT}; {show}")).stdout.contains("not repeatable"));
    let shown = sandbox.run(&format!("rm page.html; {SHORT} --seed 5; {show}"));
    assert_eq!(shown.stdout.matches("not repeatable: the bits may differ").count(), 2, "{shown:?}");
}
