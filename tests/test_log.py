"""`podrun.Log`, read back by the real tools."""

import json
import struct
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer, ThreadingHTTPServer

import pexpect
import pytest
from mlperf_logging.compliance_checker.mlp_parser.ruleset_410 import parse_generator

PROGRAM = """
import sys, numpy, podrun
settings, wandb = {"rate": numpy.float32(0.5), "name": "<b>"}, "wandb" in sys.argv
with podrun.Log(mlperf=True, wandb=wandb, tensorboard="board", settings=settings) as log:
    with log.interval("run", status="success"):
        for step in range(int(sys.argv[1]), 4):
            log.metrics(step, loss=numpy.float32(step / 2) + podrun.init().instance)
        log.event("eval_accuracy", numpy.float32(0.25), epoch_num=1, note='a "b"\\n')
        log.event("diverged", float("nan"))
"""


@pytest.fixture(autouse=True)
def _no_login(own_home, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("WANDB_API_KEY", "WANDB_MODE", "WANDB_DIR", "NETRC", "XDG_CONFIG_HOME"):
        monkeypatch.delenv(name, raising=False)


def test_mlperfs_parser_reads_the_events_of_instance_0(shell, script):
    output = shell(f"podrun run -n 2 python {script(PROGRAM)} 1").stdout
    events, failures = parse_generator(output.splitlines())
    assert failures == []
    assert [(one.key, one.value["value"]) for one in events] == [
        ("run_start", None),
        ("eval_accuracy", 0.25),
        ("diverged", None),
        ("run_stop", None),
    ]
    assert events[1].value["metadata"] == {"epoch_num": 1, "note": 'a "b"\n'}
    kinds = [json.loads(line.split("MLLOG")[1])["event_type"] for line in output.splitlines()]
    assert kinds == ["INTERVAL_START", "POINT_IN_TIME", "POINT_IN_TIME", "INTERVAL_END"]


def test_the_record_has_the_logs_step_and_any_number_of_metrics(shell, tmp_path):
    metrics = '**{f"m{number}": number for number in range(250)}'
    shell(f"podrun run python -c 'import podrun; podrun.Log().metrics(7, {metrics})'")
    (file,) = tmp_path.glob("home/runs/*/metrics.jsonl")
    reports = [json.loads(line) for line in file.read_text().splitlines()]
    assert {one["step"] for one in reports} == {7}
    assert sum(len(one["metrics"]) for one in reports) == 250


def test_tensorboard_reads_each_step_once_after_a_resume(shell, script, tmp_path):
    shell(f"podrun run -n 2 python {script(PROGRAM)} 1; python program.py 2")
    assert len(list((tmp_path / "board").iterdir())) == 2
    reader = """
        import sys
        sys.modules["tensorflow"] = None
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
        events = EventAccumulator("board").Reload()
        print([(one.step, one.value) for one in events.Scalars("loss")])
        print(events.Tensors("settings")[-1].tensor_proto.string_val[0].decode())
    """
    scalars, *text = shell(f"python {script(reader)}").stdout.splitlines()
    assert scalars == "[(1, 0.5), (2, 1.0), (3, 1.5)]"
    assert json.loads("".join(text)) == {"rate": 0.5, "name": "<b>"}


def offline_records(folder):
    """W&B's file is a LevelDB log. This one is too short to span blocks."""
    from wandb.proto.wandb_internal_pb2 import Record

    (file,) = folder.glob("wandb/offline-run-*/*.wandb")
    content, records = file.read_bytes()[7:], []
    while content:
        _, length, _ = struct.unpack("<IHB", content[:7])
        records.append(Record.FromString(content[7 : 7 + length]))
        content = content[7 + length :]
    return records


def test_without_a_login_wandb_goes_offline_and_does_not_prompt(script, tmp_path):
    script(PROGRAM)
    output, code = pexpect.run("podrun run -n 2 python program.py 1 wandb", 300, True)
    assert code == 0, output
    assert output.count(b"runs offline, since there is no login") == 1
    records = offline_records(tmp_path)
    items = [item for record in records for item in record.history.item]
    assert [one.value_json for one in items if "loss" in (one.key, *one.nested_key)] == [
        "0.5",
        "1",
        "1.5",
    ]
    config = {one.key: one.value_json for record in records for one in record.run.config.update}
    assert config["rate"] == "0.5"


def test_a_server_that_refuses_the_run_does_not_end_the_job(shell, script, monkeypatch, tmp_path):
    class Refuses(BaseHTTPRequestHandler):
        def do_POST(self):
            self.send_error(401)

    with HTTPServer(("127.0.0.1", 0), Refuses) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_API_KEY", 40 * "a")
        done = shell(f"python {script(PROGRAM)} 1 wandb")
        server.shutdown()
    assert "runs offline, since its server did not take the run" in done.stderr
    assert any(record.history.item for record in offline_records(tmp_path))


@pytest.fixture
def runs_on_server(monkeypatch):
    """Serves as little of W&B's API as its client needs. Has the runs made, and those resumed."""
    made, resumed = [], []

    class Accepts(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            query, name = request.get("query", ""), (request.get("variables") or {}).get("name")
            if "upsertBucket" in query and name:
                made.append(name)
            elif "RunResumeStatus" in query:
                resumed.append(name)
            run = {"id": "1", "name": name, "project": {"name": "p", "entity": {"name": "e"}}}
            data = {"viewer": {"id": "1", "entity": "e"}, "upsertBucket": {"bucket": run}}
            data["createRunFiles"] = {"runID": "1", "uploadHeaders": [], "files": []}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"data": data}).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Accepts) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_API_KEY", 40 * "a")
        yield made, resumed
        server.shutdown()


def test_a_restart_goes_on_with_each_of_its_runs(runs_on_server, shell, script):
    program = script("""
        import os, podrun
        is_first = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
        for fold in [0, 1] if is_first else [1]:
            with podrun.Log(wandb=True, settings={"fold": fold}) as log:
                log.metrics(1, loss=1)
        exit(is_first)
    """)
    assert "runs offline" not in shell(f"podrun run --restarts 1 python {program}").stderr
    made, resumed = runs_on_server
    _, second = dict.fromkeys(made)
    assert resumed == [second]


@pytest.mark.long
def test_equal_runs_of_a_program_a_script_and_two_jobs_stay_apart(runs_on_server, shell, script):
    program = script("import podrun; [podrun.Log(wandb=True).close() for _ in range(2)]")
    shell(f"podrun run sh -c 'python {program}; python {program}'; podrun run python {program}")
    assert len(set(runs_on_server[0])) == 6


def test_a_run_that_is_open_is_used_and_left_open(runs_on_server, shell, script):
    program = script("""
        import podrun, wandb
        with wandb.init() as run:
            with podrun.Log(wandb=True, settings={"rate": 2}) as log:
                log.metrics(1, loss=3)
            run.log({"later": 4}, step=2)
            print(run.config["rate"], run.summary["loss"])
    """)
    done = shell(f"python {program}")
    assert (done.stdout, "runs offline" in done.stderr) == ("2 3\n", False)


def test_a_step_that_goes_down_is_refused(shell, script):
    program = script("import podrun; log = podrun.Log(); log.metrics(2, a=1); log.metrics(1, a=1)")
    assert "step is 1; give a number from 2" in shell(f"python {program}", code=1).stderr


def test_a_missing_package_is_named(shell, script):
    program = script("import sys; sys.modules['wandb'] = None" + PROGRAM)
    assert "run `pip install wandb`" in shell(f"python {program} 1 wandb", code=1).stderr


def test_the_record_ends_on_the_loss_of_the_last_step(shell, script):
    program = """
        import torch, podrun.torch
        replicas = podrun.torch.Replicas(torch.nn.Linear(1, 1))
        rows = torch.arange(5.0).view(5, 1)
        for batch in podrun.torch.Loader(rows, global_batch_size=1, micro_batch_size=1):
            replicas.backward(lambda model, row: ((0 * model(row) + row).sum(), 1), batch)
    """
    done = shell(f"podrun run python {script(program)}; podrun status last --json")
    assert json.loads(done.stdout)["metrics"] == {"loss": 4}
