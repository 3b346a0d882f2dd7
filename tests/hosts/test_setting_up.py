"""Keys, --sync and podrun doctor."""

import json

import pexpect
from support import cause


def files(host, folder):
    found = host.path(folder).rglob("*")
    return {
        str(one.relative_to(host.path(folder))): one.read_text() for one in found if one.is_file()
    }


def test_sync_obeys_gitignore_and_loses_no_file(cluster):
    folder, (first, second, _) = f"{cluster.PRIVATE}/my 'new' $project", cluster.hosts
    wanted = {".gitignore": "*.log\n!keep.log\n/data/\n", "run.sh": "cat -- -n", "-n": "new\n"}
    wanted |= {"keep.log": "", "src/data/two\nlines.py": "", "src/.gitignore": "build\n"}
    unwanted = dict.fromkeys(["a.log", "data/big", "src/build/x", ".git/config"], "")
    for name, text in (wanted | unwanted).items():
        cluster.login.write(f"{folder}/{name}", text)
    second.write(f"{folder}/results", "mine")
    second.write(f"{folder}/-n", "edited there")
    line = 'cd "$FOLDER"; podrun run --no-tags --sync -H node0,node1 sh run.sh'
    done = cluster.login.run(line, env={"FOLDER": folder})
    assert (done.stdout, done.stderr) == ("new\nnew\n", "")
    assert files(first, folder) == wanted
    there = files(second, folder)
    assert [there.pop(name) for name in list(there) if "-replaced/" in name] == ["edited there"]
    assert there == wanted | {"results": "mine"}
    edit = 'cd "$FOLDER"; cp -p -- -n time; echo NEW >-n; touch -r time -- -n; '
    assert cluster.login.run(edit + line, env={"FOLDER": folder}).stdout == "NEW\nNEW\n"
    refused = cluster.login.run("cd; podrun run --sync -H node0 true", code=2)
    assert "with your keys" in cause(refused)


def test_a_virtual_environment_is_copied_on_request(cluster):
    make = f"cd {cluster.PRIVATE}; mkdir work; python -m venv --without-pip env; . env/bin/activate"
    add = "echo 'print(42)' >$(echo env/lib/*/site-packages)/answer.py"
    line = "cd work; podrun run --sync -H node2 %s python -m answer"
    cluster.login.run(f"{make}; {add}; {line % ''}", code=1)
    assert cluster.login.run(f"{make}; {line % '--sync-venv'}").stdout == "[0] 42\n"


def test_copy_key_asks_for_the_password_once(make_cluster):
    cluster = make_cluster(2)
    cluster["node1"].path(f"{cluster.HOME}/.ssh/authorized_keys").unlink()
    command, *arguments = cluster.login.argv("podrun run --copy-key -H node0,node1 hostname")
    terminal = pexpect.spawn(command, arguments, timeout=120)
    terminal.expect("node1's password:")
    terminal.sendline(cluster.PASSWORD)
    terminal.expect(r"\[1\] node1")
    terminal.expect(pexpect.EOF)
    assert cluster.login.run("podrun run -H node1 hostname").stdout == "[0] node1\n"


def test_doctor_finds_nothing_on_sound_hosts_and_measures_their_links(make_cluster):
    cluster = make_cluster(2)
    # Or the cores would decide, and other tests share those.
    cluster.shape("50mbit")
    report = json.loads(cluster.login.run("podrun doctor -H node0,node1 --json").stdout)
    names = ["login", "versions", "devices", "limits", "reach", "bandwidth"]
    expected = [(host, name, None) for host in ("node0", "node1") for name in names]
    assert [(one["host"], one["check"], one["fix"]) for one in report["checks"]] == expected
    assert "10.77.0.10 (eth0)" in report["checks"][4]["found"]
    assert 0 < int(report["checks"][5]["found"].split()[0]) < 70


def test_doctor_prints_a_fix_for_each_failure(make_cluster):
    cluster = make_cluster(5)
    cluster["node0"].path(f"{cluster.HOME}/.ssh/authorized_keys").unlink()
    cluster["node1"].write(f"{cluster.HOME}/.bashrc", "ulimit -n 200\n")
    cluster.block("node2", "node4")
    slow = "tc qdisc replace dev eth0 root tbf rate 20mbit burst 32kb latency 50ms"
    cluster["node3"].run(slow, root=True)
    fixes = cluster.login.run("podrun doctor -H node[0-4]", code=1).stdout.split("\n\n")[1]
    for expected in [
        "node0 (login): podrun cannot answer a prompt",
        "node1 (limits): raise `nofile`",
        "node2 (reach): let the firewall",
        "node3 (bandwidth): it is far below",
    ]:
        assert f"fix for {expected}" in fixes


def test_an_experiment_sets_its_hosts_up_first(cluster):
    folder = f"{cluster.PRIVATE}/experiment"
    cluster.login.write(f"{folder}/train.sh", 'echo "seed $1 on $(hostname)"')
    line = f"cd {folder}; PATH=$(dirname $(command -v podrun)):/usr/bin:/bin podrun experiment %s"
    options = "--hosts node0,node1 --total-devices 4 --seed 3 --output-from 1 sh train.sh {seed}"
    cluster.login.run(line % f"--no-setup {options}", code=2)
    assert cluster.login.run(line % options).stdout.endswith("[1] seed 3 on node1\n")
