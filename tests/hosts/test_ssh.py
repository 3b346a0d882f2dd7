"""Jobs through OpenSSH, on hosts that have no podrun, a decoy docker0, and no default route."""

import json
import os
import shlex
import signal

import pexpect
import pytest
from cluster import ROOT, eventually
from support import (
    DEMO,
    FAMILY,
    SUMS,
    TORCH,
    await_no_process,
    cause,
    on_one_machine,
    pid_of,
    python,
    started,
)


@pytest.fixture(autouse=True)
def _nothing_is_left(cluster):
    yield
    await_no_process(*cluster.everyone)


@pytest.mark.parametrize(
    "layout", ["-H node0,node1", "-H node[0-2] -n 4 -r 7", "-H login,node2:3", "--transport tcp"]
)
def test_the_demo_gives_the_hash_of_one_machine(layout, cluster):
    assert cluster.login.run(f"{DEMO} {layout}").stdout == on_one_machine(DEMO)
    assert on_one_machine(f"{DEMO} --seed 1") != on_one_machine(DEMO)


def test_the_debug_log_of_other_hosts_comes_to_the_launcher(cluster):
    log = cluster.login.run(f"PODRUN_LOG=debug {DEMO} -H node0,node1").stderr
    assert "starting an agent on node1, by ssh" in log
    assert " agent node1 agent::spawn::starter: started instance 1 as process" in log


@pytest.mark.parametrize(
    ("layout", "option", "is_exact"),
    [
        ("-H node[0-2] -n 3 -r 5", "", True),
        ("-H node0,node1 -r 3", "--over-gloo", True),
        ("-H node0,node1", "--plain", False),
    ],
)
def test_pytorch_gives_the_hash_of_one_machine(layout, option, is_exact, cluster):
    done = cluster.login.run(f"podrun run --no-tags {layout} {TORCH} {option}")
    assert (done.stdout == on_one_machine(TORCH)) == is_exact


def test_plain_ddp_runs_though_each_name_resolves_to_loopback(cluster):
    program = python(
        cluster,
        """
        import os, socket, torch, torch.distributed as dist
        assert socket.gethostbyname(socket.gethostname()) == "127.0.1.1"
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
        model(torch.tensor([1.0 + dist.get_rank()])).backward()
        print(model.module.weight.grad.item(), os.environ["NCCL_SOCKET_IFNAME"])
        dist.destroy_process_group()
        """,
    )
    done = cluster.login.run(f"podrun run --no-tags -H node0,node1 {program}")
    assert done.stdout == "1.5 =eth0\n" * 2


def test_jax_distributed_finds_the_other_host(cluster):
    done = cluster.login.run(f"podrun run -H node0,node1 python {ROOT}/tests/programs/own_jax.py")
    assert "[1] of 2: [0 1]" in done.stdout


def test_hosts_with_only_ipv6_find_each_other(make_cluster):
    login = make_cluster(2, ipv6=True).login
    line = f"podrun run --no-tags -n 3 {SUMS}"
    assert login.run(line.replace("-n 3", "-n 3 -H node0,fd77::11")).stdout == on_one_machine(line)
    assert "fd77::10" in login.run("podrun run -H node0,node1 printenv MASTER_ADDR").stdout


def test_each_instance_knows_its_place_and_the_first_has_stdin(cluster):
    line = "sh -c 'echo $(hostname) $RANK $LOCAL_RANK $LOCAL_WORLD_SIZE $GROUP_RANK $(wc -c)'"
    done = cluster.login.run(f"podrun run --no-tags -H node1:2,node0 {line}", input="x" * 300_000)
    places = ["node0 2 0 1 1 0", "node1 0 0 2 0 300000", "node1 1 1 2 0 0"]
    assert sorted(done.stdout.splitlines()) == places


def test_words_arrive_byte_for_byte_and_are_on_no_command_line_of_ours(cluster):
    words = ["a b", "", "'\"$HOME`x`\\", "two\nlines", "-oProxyCommand=x", "é"]
    program = python(
        cluster,
        """
        import json, os, sys, time
        print(json.dumps([sys.argv[1:], os.environ["SECRET"], os.getcwd()]), "up")
        while not os.path.exists("go"): time.sleep(0.01)
        """,
    )
    secret, folder = "hunter2 $x\n'", "a 'b' $c"
    line = f"podrun run --no-tags -H node0,node1 {program.replace(' ', ' ../')} {shlex.join(words)}"
    enter = f"mkdir -p {shlex.quote(folder)}; cd {shlex.quote(folder)}"
    job = started(cluster.login.start(f"{enter}; exec {line}", env={"SECRET": secret}), 2)
    assert not any("hunter2" in line for host in cluster.everyone for _, line in host.processes())
    cluster.login.write(f"{folder}/go", "")
    expected = json.dumps([words, secret, f"{cluster.SHARED}/{folder}"])
    assert job.finish().stdout == f"{expected} up\n" * 2


def test_a_banner_noisy_start_up_files_and_the_users_config_do_no_harm(make_cluster):
    cluster = make_cluster(2)
    for host in cluster.hosts:
        host.write("/etc/banner", "Keep out\n", root=True)
        host.start_sshd("Banner /etc/banner")
        host.write(f"{cluster.HOME}/.bashrc", "echo hello; echo oops >&2; printf 'no newline'\n")
    cluster.hosts[1].run("chmod 500 ~")
    config = "Host far\n HostName node1\n ProxyJump node0\nHost *\n RequestTTY force\n"
    cluster.login.write(f"{cluster.HOME}/.ssh/config", config)
    for _ in ["copied", "kept"]:
        done = cluster.login.run("podrun run --no-tags -H node0,far hostname")
        assert (sorted(done.stdout.split()), done.stderr) == (["node0", "node1"], "")
    assert len(list(cluster.hosts[0].path(f"{cluster.HOME}/.cache/podrun/bin").iterdir())) == 1


def test_no_other_session_comes_to_depend_on_our_connection(make_cluster):
    login = make_cluster(1).login
    login.write("/home/user/.ssh/config", "ControlMaster auto\nControlPath ~/.ssh/shared-%C\n")
    job = started(login.start(f"exec podrun run -H node0 {FAMILY}"), 1)
    own = started(login.start("ssh node0 'echo up; until rm done; do sleep .1; done'"), 1)
    job.signal(signal.SIGTERM)
    job.finish(143)
    login.run("ssh node0 touch done")
    own.finish()


def test_what_would_prompt_is_an_error_with_its_fix(make_cluster):
    cluster = make_cluster(3)
    cluster["node0"].path(f"{cluster.HOME}/.ssh/authorized_keys").unlink()
    cluster.login.run("ssh-keygen -R node1")
    cluster["node2"].stop_sshd()
    for host, fix in [
        ("node0", "--copy-key"),
        ("node1", "run `ssh node1` once"),
        ("node2", "that sshd runs there"),
        ("nowhere", "check the name"),
    ]:
        why = cause(cluster.login.run(f"podrun run -H login,{host} touch ran", code=1))
        assert why.startswith(f"cannot start on host {host}: ")
        assert fix in why
    assert not cluster.login.path("ran").exists()


def test_hosts_that_differ_are_named_before_the_start(cluster):
    login, (first, second, _) = cluster.login, cluster.hosts
    folder = f"{cluster.PRIVATE}/differs"
    for host, version in [(login, "3.11.1"), (first, "3.11.1")]:
        host.write(f"{folder}/python", f"#!/bin/sh\necho Python {version}\n", mode=0o755)
        host.write(f"{folder}/train.py", "new")
    line = f"cd {folder}; podrun run -H node0,node1 ./python train.py"
    assert cause(login.run(line, code=2)).startswith(f'on host node1: cannot enter "{folder}"')
    second.write(f"{folder}/train.py", "old")
    assert 'on host node1: program "./python" not found' in cause(login.run(line, code=127))
    second.write(f"{folder}/python", "#!/bin/sh\necho Python 3.12.2\n", mode=0o755)
    assert 'differ in the file "train.py"' in cause(login.run(line, code=2))
    assert "on host login, and checksum" in login.run(line.replace("node0,", "")).stderr
    second.write(f"{folder}/train.py", "new")
    warnings = login.run(line).stderr
    assert "differ in Python: 3.11.1 on host node0, and 3.12.2 on host node1" in warnings
    assert "not repeatable: the hosts differ in Python" in login.run("podrun status last").stdout
    assert "are one machine" in login.run("podrun run -H node0,10.77.0.10 true").stderr


def test_a_host_that_cannot_run_our_copy_uses_its_own_podrun_of_the_same_version(make_cluster):
    cluster = make_cluster(1)
    host, line = cluster.hosts[0], "podrun run -H node0 hostname"
    cluster.login.run(line)
    host.run("for file in ~/.cache/podrun/bin/*; do rm $file; cp /bin/false $file; done")
    assert "install one on that host" in cause(cluster.login.run(line, code=1))
    host.write(f"{cluster.HOME}/.bashrc", f"PATH=~/bin:$PATH:{ROOT}/target/venv/bin\n")
    assert cluster.login.run(line).stdout == "[0] node0\n"
    host.write(f"{cluster.HOME}/bin/podrun", "#!/bin/sh\necho ::podrun::0.0.1\n", mode=0o755)
    assert "it has podrun 0.0.1, and this host has" in cause(cluster.login.run(line, code=1))


def test_one_failure_is_the_one_cause_on_any_host(cluster):
    program = python(
        cluster,
        """
        import sys, podrun
        job = podrun.init()
        job.barrier()
        if job.instance == 3:
            sys.exit("bad batch" if sys.argv[1] == "fail" else 0)
        job.barrier()
        """,
    )
    line = f"podrun run --output-from 0 -H node[0-2] -n 6 {program}"
    done = cluster.login.run(f"{line} fail", code=1)
    assert cause(done) == "instance 3 on host node1 exited with code 1"
    assert "  | bad batch" in done.stderr
    early = cause(cluster.login.run(f"{line} leave", code=1))
    assert early.startswith("instance 3 on host node1 exited with code 0 too early")


def test_a_stall_report_and_the_status_name_the_host_that_all_wait_for(cluster):
    program = python(
        cluster,
        """
        import time, podrun
        job = podrun.init()
        job.barrier()
        print("up")
        if job.instance == 3:
            time.sleep(999)
        job.barrier()
        """,
    )
    line = f"exec podrun run -H node0,node1 -n 4 --stall-warning 1 {program}"
    job = started(cluster.login.start(line), 4)
    eventually(lambda: "program.py:7 in <module>" in job.stderr)
    assert "instance 3 on host node1 is asleep" in job.stderr
    assert "instances 0-1 on host node0 are waiting for instances 2-3 in barrier" in job.stderr
    status = json.loads(cluster.login.run("podrun status last --json").stdout)
    assert [one["host"] for one in status["live"]["instances"]] == 2 * ["node0"] + 2 * ["node1"]
    cluster.login.run("podrun stop last")
    assert cause(job.finish(143)) == "the job was stopped by SIGTERM"


@pytest.mark.parametrize(
    ("host", "victim", "code", "expected"),
    [
        ("login", "podrun run", -9, None),
        ("login", "-- node1 ", 1, "the link to host node1 was lost"),
        ("node1", "sshd: user", 1, "the link to host node1 was lost"),
        ("node1", "internal watchdog", 1, "the link to host node1 was lost"),
        ("node1", "internal agent", 137, "the agent on host node1 was killed by SIGKILL"),
    ],
)
def test_nothing_outlives_sigkill_of_any_part(host, victim, code, expected, cluster):
    job = started(cluster.login.start(f"exec podrun run -H node0,node1 -n 4 {FAMILY}"), 4)
    os.kill(pid_of(cluster[host], victim), signal.SIGKILL)
    done = job.finish(code)
    assert expected is None or cause(done).startswith(expected)


def test_a_signal_makes_all_hosts_save_the_same_step(cluster):
    line = "podrun demo --epochs 100000 --checkpoint-dir signalled -H node0,node1"
    job = cluster.login.start(f"exec {line}")
    eventually(lambda: any(cluster.login.path("signalled").glob("step-*")))
    job.signal(signal.SIGINT)
    why = cause(job.finish(130))
    newest = max(cluster.login.path("signalled").glob("step-*")).name
    assert why.endswith(f"step {int(newest[5:])} is saved")
    assert not any(cluster.login.path("signalled").glob("rank*"))


def test_strangers_at_our_port_are_dropped_and_the_job_goes_on(cluster):
    program = python(
        cluster,
        """
        import os, time, podrun
        print("up")
        while not os.path.exists("strangers"): time.sleep(0.01)
        podrun.init().barrier()
        """,
    )
    job = started(cluster.login.start(f"podrun run -H node0,node1 {program}"), 2)
    sockets = cluster["node1"].run("ss -Hltnp", root=True).stdout.splitlines()
    (port,) = [line.split()[3].split(":")[-1] for line in sockets if "podrun" in line]
    address = f"/dev/tcp/node1/{port}"
    noise = f"exec 4<>{address}; head -c 48 /dev/urandom >&4; wc -c <&4"
    silent = cluster["node2"].start(f"exec 3<>{address}; {noise}; touch strangers; cat <&3 | wc -c")
    job.finish()
    assert silent.finish().stdout.split() == ["16", "16"]


def test_a_hosts_bytes_do_not_grow_with_the_number_of_hosts(make_cluster):
    cluster = make_cluster(8)
    cluster.login.run("podrun run -H node[0-7] true")
    for hosts, least in [(2, 1), (4, 1.5), (8, 1.75)]:
        before = cluster.hosts[1].bytes_sent()
        sizes = "--min-size 16MiB --max-size 16MiB"
        cluster.login.run(f"podrun bench -H node[0-{hosts - 1}]:2 {sizes}")
        # It makes eight calls.
        assert least <= (cluster.hosts[1].bytes_sent() - before) / (8 << 24) < 2


def test_256_instances_on_16_hosts_give_the_hash_of_one_machine(make_cluster):
    line = "podrun demo --epochs 1"
    done = make_cluster(16).login.run(f"{line} -H node[0-15] -n 256")
    assert done.stdout == on_one_machine(line)


def test_breakpoint_works_on_another_host(make_cluster):
    cluster = make_cluster(2)
    program = "import os; mine = 40 + int(os.environ['RANK']); mine == 41 and breakpoint()\npass"
    line = f"podrun run -H node0,node1 python3 -c {shlex.quote(program)}"
    command, *arguments = cluster.login.argv(line)
    terminal = pexpect.spawn(command, arguments, timeout=120)
    terminal.expect_exact("[1] (Pdb) ")
    terminal.sendline("p mine * 100")
    terminal.expect_exact("4100")
    terminal.sendline("continue")
    terminal.expect(pexpect.EOF)
    assert terminal.wait() == 0
