//! What becomes of the instances' output.

use crate::sandbox::{Sandbox, run};

#[test]
fn lines_are_tagged_and_stay_on_their_stream() {
    let job = run("podrun run -n 2 sh -c 'echo out; printf unfinished; echo err $RANK >&2'");
    assert_eq!(job.sorted_lines(), ["[0] out", "[0] unfinished", "[1] out", "[1] unfinished"]);
    assert!(job.stderr.contains("[0] err 0\n") && job.stderr.contains("[1] err 1\n"), "{job:?}");
}

#[test]
fn the_filter_shows_only_those_asked_for() {
    let job = run("podrun run -n 12 --output-from 1,10-11 sh -c 'echo $RANK'");
    assert_eq!(job.sorted_lines(), ["[ 1] 1", "[10] 10", "[11] 11"]);
}

#[test]
fn lines_written_in_bits_by_many_at_once_arrive_whole_and_in_order() {
    let job = run("podrun run -n 4 sh -c 'for i in $(seq 2000); do
            printf $RANK; printf :; echo $i; printf e >&2; echo rr >&2; done' 2>&1");
    for own in 0..4 {
        let lines = job.stdout.lines().filter_map(|line| line.strip_prefix(&format!("[{own}] ")));
        let (errors, lines): (Vec<_>, Vec<_>) = lines.partition(|&line| line == "err");
        assert!(lines.into_iter().eq((1..=2000).map(|line| format!("{own}:{line}"))));
        assert_eq!(errors.len(), 2000);
    }
}

#[test]
fn lines_prompts_and_bars_appear_while_the_instance_runs() {
    for (written, shown) in
        [(r"line\n", "[0] line\n"), ("name? ", "[0] name? "), (r"\r1\r2", "[0] 1\r[0] 2")]
    {
        let sandbox = Sandbox::new();
        let job =
            sandbox.start(&format!("exec podrun run sh -c 'printf \"{written}\"; sleep 999' >log"));
        crate::sandbox::eventually(|| sandbox.read("log") == shown);
        job.signal(rustix::process::Signal::TERM);
        assert_eq!(job.finish().code, 143);
    }
}

#[test]
fn bytes_that_are_not_utf8_pass_unchanged() {
    let job = run(r"podrun run printf 'a\377\0b\r\n' | cmp - <(printf '[0] a\377\0b\r\n')");
    assert_eq!(job.code, 0, "{job:?}");
}

#[test]
fn without_tags_binary_output_passes_byte_for_byte() {
    let job = run(r"{ seq 999999 | gzip; printf '\r\r\033[A\r\nend\r'; } >data
        podrun run -n 2 --no-tags sh -c '[ $RANK = 0 ] || cat data' | cmp - data");
    assert_eq!(job.code, 0, "{job:?}");
}

#[test]
fn lines_of_100_mb_arrive_whole_in_bounded_memory_through_a_slow_reader() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "job",
        r#"head -c 100000000 /dev/zero | tr '\0' $RANK; echo
           launcher=$(cut -d' ' -f4 /proc/$PPID/stat)
           grep -h VmHWM /proc/$PPID/status /proc/$launcher/status | tr -dc '0-9\n' >>peaks"#,
    );
    let job =
        sandbox.run("podrun run -n 2 sh job | (sleep 2; cat >log); tr -s 01 <log; wc -c <log");
    assert_eq!(job.sorted_lines(), ["200000010", "[0] 0", "[1] 1"]);
    let peaks_kib: Vec<u32> =
        sandbox.read("peaks").lines().map(|peak| peak.parse().unwrap()).collect();
    assert!(peaks_kib.len() == 4 && peaks_kib.iter().all(|&peak| peak < 32_000), "{peaks_kib:?}");
}

#[test]
fn a_closed_pipe_ends_the_job_without_a_word() {
    let job = run("podrun run -n 2 --output-from 1 yes | head -n 2");
    assert_eq!((job.code, &*job.stdout, &*job.stderr), (141, "[1] y\n[1] y\n", ""));
}

#[test]
fn output_that_cannot_be_written_is_a_failure() {
    run("podrun run echo lost >/dev/full").assert_cause(1, &["cannot write", "No space left"]);
}

#[test]
fn a_helper_may_finish_the_output_of_an_instance_that_has_ended() {
    let job = run(
        "podrun run bash -c 'exec > >(trap \"\" TERM; touch up; tr a b); until [ -e up ]; do :; done; echo a'",
    );
    assert_eq!(job.sorted_lines(), ["[0] b"]);
}
