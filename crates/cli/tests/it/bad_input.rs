//! Bad input gets one line with the cause and the fix, and starts nothing.

use crate::sandbox::{Sandbox, run};

#[test]
fn a_bad_command_line_starts_nothing() {
    let sandbox = Sandbox::new();
    for (options, cause, fix) in [
        ("-n 0", "--num-instances is 0", "give at least 1"),
        ("-n -1", "'-1'", "give a whole number"),
        ("-n two", "'two'", "or `auto`"),
        ("-n 99999999999999999999", "past every limit", "give a smaller number"),
        ("-n 2000000", "--num-instances is 2000000", "limit of 1048576"),
        ("-n 1025", "limit of 1024 per host", "ask for fewer"),
        ("-r 5000", "limit of 4096 per host", "ask for fewer"),
        ("-n 4 -r 3", "3 is fewer than the 4 instances", "give at least 4 replicas"),
        ("-r 0", "--num-replicas is 0", "give at least 1"),
        ("--devices-per-replica 0", "--devices-per-replica is 0", "give at least 1"),
        ("--threads-per-replica 1025", "--threads-per-replica is 1025", "limit of 1024"),
        ("--num-instanses 2", "'--num-instanses'", "did you mean '--num-instances'?"),
        ("--nproc-per-node 2", "'--nproc-per-node'", "podrun's option is -n"),
        ("-np 2", "'p'", "podrun's option is -n"),
        ("-m", "'-m'", "python -m"),
        ("-q", "'-q'", "see `podrun run --help`"),
        ("--grace nan", "'nan'", "give seconds"),
        ("--json", "--dry-run", "see `podrun run --help`"),
        ("-n 2 --output-from 1-2", "names instance 2", "choose from 0-1"),
        ("--output-from all", "'all'", "such as 0 or 0,2-3"),
        ("-H=-oProxyCommand", "is no host's name", "start with a letter"),
        ("-H 'n[2-1]'", "no valid range", "node[01-04,7]"),
        ("--host-file missing", "\"missing\"", "check the path"),
        ("--hostfile hosts", "'--hostfile'", "--host-file"),
        ("-H 'localhost max_slots=1' -n 2", "max_slots of 1", "ask for fewer"),
        ("--engine local -H other", "--engine local", "leave it out"),
        ("--engine ssh", "needs hosts", "-H"),
        ("--engine slurm", "needs an allocation", "sbatch"),
        ("--engine local --transport mpi", "needs ranks", "--engine mpi"),
        ("--transport shm -H a,b", "cannot join several hosts", "leave it out"),
        ("--restarts 1 --min-hosts 3 -H a,b", "--min-hosts is 3", "from 1 to 2"),
        ("--dry-run --sync", "changes nothing", "leave out"),
        ("-x =1", "no variable's name", "write -x NAME"),
        ("-x CUDA_VISIBLE_DEVICES=1", "-x cannot set", "set it for podrun itself"),
    ] {
        sandbox
            .run(&format!("podrun run {options} touch started"))
            .assert_refused(2, &[cause, fix]);
        assert!(!sandbox.path("started").exists());
    }
}

#[test]
fn the_other_commands_refuse_alike() {
    run("podrun run -n 2").assert_refused(2, &["no program", "name one"]);
    run("podrun runn true").assert_refused(2, &["did you mean 'run'?"]);
    run("podrun demo -n 3 -r 2").assert_refused(2, &["give at least 3 replicas"]);
    run("podrun demo --epochs 0").assert_refused(2, &["from 1 to 100000"]);
    run("podrun bench -n 0").assert_refused(2, &["--num-instances is 0"]);
    run("podrun bench --max-size lots").assert_refused(2, &["such as 64KiB"]);
    run("podrun bench --min-size 1GiB").assert_refused(2, &["above --max-size"]);
    run("podrun bench --collective barrier --sizes 8").assert_refused(2, &["no size"]);
    run("podrun bench --sizes 8 --max-size 16").assert_refused(2, &["cannot be used with"]);
}

#[test]
fn a_program_that_cannot_run_is_named_once() {
    for (setup, program, code, words) in [
        ("", "trian", 127, "\"trian\" not found; check its spelling"),
        ("", "./trian", 127, "not found; check the path"),
        ("", "'python a.py'", 127, "separate words"),
        ("", "A=1 env", 127, "write -x NAME=VALUE"),
        (r"printf 'MZ\0' >job; chmod +x job", "./job", 126, "neither a Linux program nor a script"),
        ("", "''", 127, "not found"),
        ("touch train.py", "train.py", 127, "write `python ./train.py`"),
        (
            "touch job",
            "./job",
            126,
            "not executable; write its interpreter before it, or run `chmod +x",
        ),
        ("mkdir job", "./job", 126, "not a file"),
        ("echo pass >a.py; chmod +x a.py", "./a.py", 126, "no #! line"),
        (r"printf '#!/bin/sh\r\n' >job; chmod +x job", "./job", 126, "CRLF"),
        (r"printf '#!/usr/bin/env sh\r\n' >job; chmod +x job", "./job", 126, "CRLF"),
        (r"printf '\xef\xbb\xbf#!/bin/sh\n' >job; chmod +x job", "./job", 126, "byte-order mark"),
        ("echo '#! /no/sh -e' >job; chmod +x job", "./job", 126, "\"/no/sh\", which is missing"),
        (
            "echo '#!/usr/bin/env pyton' >job; chmod +x job",
            "./job",
            126,
            "\"pyton\", which is missing",
        ),
    ] {
        run(&format!("{setup}\npodrun run -n 300 {program}")).assert_refused(code, &[words]);
    }
    run("podrun run --dry-run trian").assert_refused(127, &["not found"]);
}

#[test]
fn scripts_run_as_a_shell_would_run_them() {
    for first_line in ["#!/bin/sh", "#!/usr/bin/env sh", "#!/usr/bin/env -S sh -e", ""] {
        let script = format!("printf '%s\\n' '{first_line}' 'echo ran' >job; chmod +x job");
        assert_eq!(
            run(&format!("{script}; podrun run -x PATH=.:/bin job")).sorted_lines(),
            ["[0] ran"]
        );
    }
}
