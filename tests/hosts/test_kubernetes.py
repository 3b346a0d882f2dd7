"""Jobs on Kubernetes: a real control plane, and pods that a stand-in for the kubelet runs."""

import json
import os
import re
import signal
import time

import pytest
from cluster import ROOT, eventually
from kubelet import NODES
from support import (
    DEMO,
    FAMILY,
    SUMS,
    await_no_process,
    cause,
    on_one_machine,
    pid_of,
    send,
    started,
)

PROGRAMS = ROOT / "tests/programs"
LONG = pytest.mark.long
PODS = "--engine kubernetes --image trainer"
RUN = f"podrun run --no-tags {PODS}"
WITH_VOLUME = f"--pod-template {ROOT}/examples/kubernetes/pod.yaml"
BLOCKS = re.findall(r"^```sh\n(.*?)^```", (ROOT / "docs/kubernetes.md").read_text(), re.S | re.M)


@pytest.fixture
def k8s(control_plane):
    """Each test ends with no object in the cluster, and no process on the user's machine."""
    control_plane.user.run("rm -rf ./*")
    yield control_plane
    try:
        await_nothing(control_plane)
        await_no_process(control_plane.user)
    finally:
        control_plane.admin("delete jobs,resourcequotas --all")


def await_nothing(k8s):
    eventually(lambda: not k8s.objects(), secs=90)


def start_counting(k8s, options, steps="3"):
    """Returns once the job waits in the first of `steps`."""
    counting = f"{PROGRAMS}/paced.py {steps} {PROGRAMS}/counting.py saved"
    program = f"env --chdir=/checkpoints python {counting}"
    tags = "" if "--detach" in options else "--no-tags"
    job = k8s.user.start(f"exec podrun run {tags} {PODS} {WITH_VOLUME} {options} {program}")
    reach(k8s, job, steps[0])
    return job


def reach(k8s, job, step):
    eventually(lambda: k8s.user.path(f"at-{step}").exists() or job.process.poll())
    assert not job.process.poll(), job.stderr


def status(k8s):
    return json.loads(k8s.user.run("podrun status --json last").stdout)


def evict(k8s, host):
    name = k8s.pod(host)
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    path = f"/api/v1/namespaces/team/pods/{name}/eviction"
    k8s.admin(f"create --raw {path} --filename -", input=json.dumps(eviction))


def kill_all_of_user(k8s, number=signal.SIGKILL):
    send([pid for pid, _ in k8s.user.processes()], number)
    await_no_process(k8s.user)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """The output of `start_counting`, which shows each step once and the hash."""
    line = f"python {PROGRAMS}/counting.py {tmp_path_factory.mktemp('unbroken')}"
    assert on_one_machine(f"{line}/0") != on_one_machine(f"{line}/1 1")
    return on_one_machine(f"{line}/0")


def test_pods_give_the_bits_of_one_machine_and_are_gone_with_the_command(k8s):
    done = k8s.user.run(f"{DEMO} {PODS} --num-hosts 2 -n 3")
    assert k8s.objects() == []
    assert done.stdout == on_one_machine(DEMO) != on_one_machine(f"{DEMO} --seed 1")
    record = status(k8s)
    assert (record["state"], [count for _, count in record["hosts"]]) == ("ok", [2, 1])
    assert record["metrics"]
    assert "weights=" in k8s.user.run("podrun logs").stdout


def test_arguments_variables_stdin_and_files_arrive_whole_and_stand_in_no_object(k8s):
    k8s.user.write("project/.gitignore", "*.log\n")
    k8s.user.write("project/left.log", "")
    k8s.user.write(
        "project/show.sh",
        """
        printf '%s|' "$@" "$TOKEN" "$OTHER" | od -An -c | tr -d ' \\n'
        ls; stat -f -c '%T %b' /dev/shm; read -r line; echo "$line" >&2; echo up
        until [ -e /checkpoints/go ]; do sleep 0.05; done; exit 7
        """,
    )
    line = f"{RUN} {WITH_VOLUME} --sync -x TOKEN sh show.sh '$(HOME)' '$$' $'\\xff' ''"
    variables = {"TOKEN": "hunter2$(PATH)", "OTHER": "stays"}
    job = started(k8s.user.start(f"cd project; exec {line}", variables, "typed\n"), 1)
    objects = k8s.objects()
    assert {one["kind"] for one in objects} == {"Job", "Pod", "Service", "Secret"}
    assert not re.search("hunter2|show.sh", json.dumps(objects))
    k8s.user.write("go", "")
    done = job.finish(7)
    assert done.stdout.startswith("$(HOME)|$$|377||hunter2$(PATH)||show.sh\ntmpfs ")
    # Without our volume, a container has 64 MiB there.
    assert int(done.stdout.split()[2]) > (64 << 20) // 4096
    assert done.stderr.startswith("typed\n")
    assert re.match(r"instance 0 on host podrun-\w+-0 exited with code 7", cause(done))


def test_an_eviction_is_saved_and_a_new_pod_goes_on(k8s, unbroken):
    job = start_counting(k8s, "--num-hosts 2")
    evict(k8s, 1)
    eventually(lambda: "new pod" in job.stderr or not job.running())
    k8s.user.write("go", "")
    assert job.finish().stdout == unbroken
    (recovery,) = status(k8s)["recoveries"]
    assert re.match(
        r"the pod of host \S+-1 was evicted or deleted; step 3 is saved", recovery["cause"]
    )
    assert recovery["steps_again"] == 0


def test_a_detached_job_outlives_the_users_machine(k8s, unbroken):
    job = start_counting(k8s, "--detach --num-hosts 2")
    name = job.finish().stdout.strip()
    kill_all_of_user(k8s, signal.SIGTERM)
    assert [one["instance"] for one in status(k8s)["live"]["instances"]] == [0, 1]
    kill_all_of_user(k8s)
    k8s.user.write("go", "")

    def left():
        return sorted((one["kind"], one["status"].get("phase")) for one in k8s.objects("jobs,pods"))

    # Only the finished launcher's pod stays, and holds the job's ending.
    eventually(lambda: left() == [("Job", None), ("Pod", "Succeeded")])
    eventually(lambda: not k8s.objects("services,secrets"))
    lines = k8s.user.run(f"podrun logs {name}").stdout.splitlines(keepends=True)
    assert "".join(line[4:] for line in lines if line.startswith("[0] ")) == unbroken
    assert (status(k8s)["state"], k8s.objects()) == ("ok", [])


def test_nothing_is_left_after_sigkill_of_the_command(k8s):
    job = started(k8s.user.start(f"exec {RUN} --num-hosts 2 {FAMILY}"), 2)
    job.signal(signal.SIGKILL)
    await_nothing(k8s)
    assert status(k8s)["state"] == "stopped"


@pytest.mark.parametrize(
    ("options", "code", "expected"),
    [
        ("--gpus-per-host 8 --wait=1", 1, "cannot be scheduled: .* Insufficient nvidia.com/gpu"),
        ("--gpus-per-host 8 --wait=3 --detach", 1, "cannot be scheduled"),
        ("--namespace other", 1, "in namespace other, you lack the rights to create jobs, "),
        ("--image misspelt", 1, "cannot pull image misspelt: .*not found"),
        ("--image without-podrun", 1, "finds no podrun in the PATH of image without-podrun"),
        ("--image without-python", 127, 'program "python" not found.* in the image'),
    ],
)
def test_a_fault_at_the_start_is_named(k8s, options, code, expected):
    image = "" if "--image" in options else "--image trainer"
    done = k8s.user.run(f"podrun run {image} {options} python -c 0", code)
    assert re.search(expected, cause(done))


def test_checkpoints_that_would_vanish_are_refused(k8s):
    done = k8s.user.run(f"{DEMO} {PODS} {WITH_VOLUME} --checkpoint-dir saved", code=1)
    assert (
        '"/workspace/saved" would vanish with the pod; save them under "/checkpoints"'
        in done.stderr
    )
    assert not done.stdout


def test_a_dry_run_prints_manifests_that_the_cluster_takes(k8s):
    options = (
        "--num-hosts 4 --gpus-per-host 8 --cores-per-host 1.5 --memory-per-host 2Gi --grace 5m"
    )
    line = f"{RUN} {WITH_VOLUME} {options} --dry-run"
    taken = k8s.user.run(f"{line} | kubectl create --dry-run=server --filename - --output name")
    kinds = [name.split("/")[0] for name in taken.stdout.split()]
    assert kinds == ["job.batch", "job.batch", "service", "secret"]
    launcher, hosts, service, _ = json.loads(k8s.user.run(f"{line} --json").stdout)["items"]
    pod = hosts["spec"]["template"]["spec"]
    limits = {"nvidia.com/gpu": "8", "cpu": "1500m", "memory": "2048Mi"}
    assert pod["containers"][0]["resources"]["limits"] == limits
    assert (hosts["spec"]["completions"], service["spec"]["clusterIP"]) == (4, "None")
    assert pod["terminationGracePeriodSeconds"] > 300
    assert hosts["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "default"
    own = launcher["spec"]["template"]["spec"]
    assert own["tolerations"] == pod["tolerations"]
    assert "persistentVolumeClaim" not in json.dumps(own)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("spec: {}", "with `apiVersion: v1` and `kind: Pod`"),
        ("{apiVersion: v1, kind: Pod, spec: [}", "cannot read it"),
        ("apiVersion: v1\nkind: Pod\nspec:\n  containers:\n    name: a", "must be a list"),
        ("apiVersion: v1\nkind: Pod\nspec:\n  containers: [{command: [a]}]", "drop `command`"),
        ("apiVersion: v1\nkind: Pod\nspec:\n  containers: [{}, {}]", "a second container"),
        ("apiVersion: v1\nkind: Pod\nspec:\nvolumes: []", '"volumes" beside'),
    ],
)
def test_a_wrong_template_is_refused(control_plane, text, expected):
    control_plane.user.write("pod.yaml", text)
    assert expected in cause(control_plane.user.run(f"{RUN} --pod-template pod.yaml true", code=2))


def test_a_typo_in_a_template_names_the_file(k8s):
    k8s.user.write("pod.yaml", "apiVersion: v1\nkind: Pod\nspec:\n  toleration: []")
    said = cause(k8s.user.run(f"{RUN} --pod-template pod.yaml true", code=1))
    assert re.search('"toleration".*; correct that in the pod template ".*pod.yaml"$', said)


@LONG
def test_a_queued_detached_job_waits_and_runs_once_there_is_room(k8s):
    k8s.admin("create quota small --hard pods=2")
    eventually(lambda: k8s.objects("resourcequotas")[0]["status"].get("used"))
    k8s.user.run(f"podrun run {PODS} --num-hosts 2 --detach --wait echo ran")
    assert status(k8s)["state"] == "waiting"
    k8s.admin("delete quota small")
    eventually(lambda: status(k8s)["state"] == "ok")
    assert k8s.user.run("podrun logs last").stdout.count("ran\n") == 2


@LONG
def test_a_trainer_without_checkpoints_must_also_keep_its_result(k8s):
    make = "transformers.Trainer(model, arguments, train_dataset=[{'input': [1.0]}] * 4).train()"
    lines = [
        "import torch, transformers",
        "arguments = transformers.TrainingArguments('out', save_strategy='no', use_cpu=True)",
        "model = torch.nn.Linear(1, 1)",
    ]
    k8s.user.write("train.py", "\n".join([*lines, make]))
    refused = k8s.user.run(f"{RUN} --sync --exact --global-batch-size 8 python train.py", code=1)
    assert '"/podrun/work/out" would vanish with the pod' in refused.stderr


@LONG
def test_a_quota_is_named_and_can_be_waited_out(k8s):
    k8s.admin("create quota small --hard pods=2")
    eventually(lambda: k8s.objects("resourcequotas")[0]["status"].get("used"))
    refused = k8s.user.run(f"{RUN} --num-hosts 2 --wait=3 true", code=1)
    assert "is over a quota: exceeded quota: small" in cause(refused)
    job = k8s.user.start(f"exec {RUN} --num-hosts 2 --wait echo ran")
    eventually(lambda: "exceeded quota" in job.stderr)
    k8s.admin("delete quota small")
    assert job.finish().stdout == 2 * "ran\n"


@LONG
def test_oomkilled_is_named(k8s):
    source = 'import os, time; b = b"x" * (int(os.environ["RANK"]) << 28); time.sleep(99)'
    program = f"python -c '{source}'"
    done = k8s.user.run(f"{RUN} --num-hosts 2 --memory-per-host 128Mi {program}", code=137)
    assert re.match(r"the pod of host \S+-1 was OOMKilled at its limit of 128Mi", cause(done))
    assert status(k8s)["state"] == "out of memory"


@LONG
def test_a_stall_is_reported_and_ctrl_c_is_passed_on(k8s):
    source = "import podrun, time; j = podrun.init(); j.instance and time.sleep(99); j.barrier()"
    program = f"python -c '{source}'"
    job = k8s.user.start(f"exec {RUN} --num-hosts 2 --stall-warning 1 {program}")
    eventually(lambda: "barrier" in job.stderr or not job.running())
    job.signal(signal.SIGINT)
    assert "stopped by SIGINT" in cause(job.finish(130))


@LONG
def test_a_reader_that_is_gone_ends_the_job(k8s):
    assert k8s.user.run(f"{RUN} yes | head -1", code=141).stdout == "y\n"


@LONG
def test_stop_saves_and_resize_adds_and_removes_pods(k8s, unbroken):
    job = start_counting(k8s, "--num-hosts 1", steps="3,5,7")
    assert "give --num-hosts" in cause(k8s.user.run("podrun resize last -H a", code=2))
    assert "-n 3 -r 3" in k8s.user.run("podrun resize last --num-hosts 3").stdout
    reach(k8s, job, 5)
    assert "-n 4 -r 4" in k8s.user.run("podrun resize last --num-hosts 2 -n 4").stdout
    eventually(lambda: len(k8s.objects("pods")) == 3)
    reach(k8s, job, 7)
    assert "step 7 is saved" in k8s.user.run("podrun stop last").stdout
    assert k8s.objects() == []
    first = job.finish(143).stdout
    k8s.user.write("go", "")
    program = f"python {PROGRAMS}/counting.py /checkpoints/saved"
    assert first + k8s.user.run(f"{RUN} {WITH_VOLUME} {program}").stdout == unbroken


@LONG
@pytest.mark.parametrize("victims", [["launcher"], ["launcher", 0, 1]])
def test_a_job_goes_on_after_the_eviction_of_its_launcher(k8s, unbroken, victims):
    job = start_counting(k8s, "--num-hosts 2 --sync")
    for victim in victims:
        evict(k8s, victim)
    eventually(lambda: "launcher's pod was evicted" in job.stderr or not job.running())
    k8s.user.write("go", "")
    assert job.finish().stdout == unbroken
    assert "launcher" in status(k8s)["recoveries"][-1]["cause"]


@LONG
def test_a_detached_job_goes_on_after_its_launchers_node_is_drained(k8s, unbroken):
    start_counting(k8s, "--detach --num-hosts 2 -n 3").finish()
    kill_all_of_user(k8s)
    node = k8s.admin(f"get pod {k8s.pod('launcher')} --output jsonpath={{.spec.nodeName}}")
    k8s.admin(f"drain {node} --delete-emptydir-data")
    k8s.user.write("go", "")
    k8s.admin(f"uncordon {' '.join(NODES)}")
    assert k8s.user.run("podrun logs -f").stdout.endswith(unbroken.splitlines(keepends=True)[-1])
    assert status(k8s)["state"] == "ok"


@LONG
@pytest.mark.parametrize("victim", ["launcher", 1])
def test_a_job_goes_on_after_the_loss_of_a_node(k8s, unbroken, victim):
    job = start_counting(k8s, "--num-hosts 2 --restarts 1 --host-timeout 3")
    eventually(k8s.user.path("saved/step-000000002").exists)
    name = k8s.pod(victim)
    k8s.kubelet.pods[name].host.silence()
    k8s.kubelet.pods[name].is_frozen = True
    k8s.user.write("go", "")
    send([pid for pid, _ in k8s.kubelet.pods[name].host.processes()], signal.SIGKILL)
    # The node's controller does this after five minutes. Nobody confirms it.
    k8s.admin(f"delete pod {name} --wait=false")
    eventually(lambda: unbroken.splitlines()[-1] in job.stdout or not job.running())
    k8s.kubelet.pods[name].is_frozen = False
    assert job.finish().stdout.endswith(unbroken.splitlines(keepends=True)[-1])
    assert status(k8s)["restarts"] == 1


@LONG
def test_a_new_pod_that_cannot_be_scheduled_is_named(k8s):
    job = start_counting(k8s, "--num-hosts 2")
    k8s.admin(f"cordon {' '.join(NODES)}")
    evict(k8s, 1)
    eventually(lambda: "cannot be scheduled" in job.stderr or not job.running())
    assert "cannot be scheduled" in k8s.user.run("podrun status last").stdout
    k8s.admin(f"uncordon {' '.join(NODES)}")
    k8s.user.write("go", "")
    job.finish()


@LONG
def test_a_program_without_checkpoints_is_not_started_again_unasked(k8s):
    job = started(k8s.user.start(f"exec {RUN} --num-hosts 2 {FAMILY}"), 2)
    evict(k8s, 0)
    assert "was evicted or deleted" in cause(job.finish(143))
    assert "with --restarts" in job.stderr


@LONG
def test_nothing_is_left_after_sigkill_of_the_launcher_in_its_pod(k8s):
    job = started(k8s.user.start(f"exec {RUN} --num-hosts 2 {FAMILY}"), 2)
    os.kill(pid_of(k8s.kubelet.pods[k8s.pod("launcher")].host, "pod-launcher"), signal.SIGKILL)
    assert cause(job.finish(137)).startswith("the launcher was killed by SIGKILL")


@LONG
def test_nothing_is_left_after_the_users_machine_is_gone(k8s):
    job = start_counting(k8s, "--num-hosts 2")
    guard = pid_of(k8s.user, "kubernetes-guard")
    os.kill(guard, signal.SIGKILL)
    job.signal(signal.SIGKILL)
    eventually(lambda: not k8s.objects(), secs=400)
    assert k8s.user.path("saved/step-000000003").exists()


@LONG
def test_a_minute_without_the_api_server_loses_no_line(k8s):
    program = "sh -c 'echo up; for i in $(seq 70); do echo $i; sleep 1; done'"
    job = started(k8s.user.start(f"exec {RUN} {program}"), 1)
    k8s.stop_api_server()
    time.sleep(60)
    k8s.start_api_server()
    assert job.finish().stdout.split() == ["up", *map(str, range(1, 71))]


@LONG
def test_sixteen_pods_and_mpi_ranks_give_the_bits_of_one_machine(k8s):
    for count, engine in [(16, "kubernetes"), (2, "mpi")]:
        line = f"podrun run --no-tags -n {count}"
        done = k8s.user.run(f"{line} --engine {engine} --image trainer --num-hosts {count} {SUMS}")
        assert done.stdout == on_one_machine(f"{line} {SUMS}")


@LONG
def test_doctor_checks_the_pods(k8s):
    checks = json.loads(k8s.user.run(f"podrun doctor {PODS} --num-hosts 2 --json").stdout)["checks"]
    assert {"login", "limits", "reach", "bandwidth"} <= {one["check"] for one in checks}
    assert "cannot pull image" in k8s.user.run("podrun doctor --image misspelt", code=1).stdout


@LONG
def test_the_commands_of_the_manual_work(k8s):
    k8s.user.write("train.py", (PROGRAMS / "counting.py").read_text())
    k8s.user.write("long.py", (PROGRAMS / "counting.py").read_text().replace("< 12", "< 1e9"))
    k8s.user.write("pod.yaml", (ROOT / "examples/kubernetes/pod.yaml").read_text())
    assert len(BLOCKS) > 3
    for block in BLOCKS:
        assert k8s.user.run(f"set -e\nIMAGE=trainer\n{block}").stdout
