"""A PyTorch job that is killed, and resumed on whatever is free."""

import json

import pytest
import safetensors.torch

PROGRAM = "python tests/programs/resumable.py"


@pytest.mark.long
def test_killed_twice_in_mid_epoch_it_ends_with_the_bits_of_an_unbroken_run(shell, tmp_path):
    unbroken = shell(f"{PROGRAM} {tmp_path}/unbroken indexed").stdout
    assert unbroken.startswith("12 ")
    program = f"{PROGRAM} {tmp_path}/broken indexed"
    shell(f"podrun run -n 3 -r 3 {program} SIGKILL 6", code=137)
    assert (
        "resuming after step" in shell(f"podrun run -n 2 -r 4 {program} SIGKILL 9", code=137).stderr
    )
    last = shell(f"podrun run --no-tags -n 1 -r 1 {program}")
    assert last.stdout == unbroken
    assert "podrun: warning" not in last.stderr

    shell(f"podrun export {tmp_path}/broken {tmp_path}/model.safetensors")
    assert (
        safetensors.torch.load_file(tmp_path / "model.safetensors")["1.num_batches_tracked"] == 12
    )
    record = json.loads(shell("podrun status last --json").stdout)
    assert record["instances"][0]["step"] == 12
    assert record["instances"][0]["data_secs"] > 0
    assert record["metrics"]["loss"] > 0
    assert record["versions"]["torch"].startswith("2.")


def test_a_signal_to_every_process_leaves_the_workers_time_for_the_save(shell, script, tmp_path):
    program = script("""
        import multiprocessing, os, signal, sys
        import podrun.torch

        if __name__ == "__main__":
            sizes = {"global_batch_size": 1, "micro_batch_size": 1}
            data = podrun.torch.Loader(range(99), **sizes, num_workers=2)
            with podrun.Checkpoints(sys.argv[1], {"loader": data}) as checkpoints:
                for batch in data:
                    if checkpoints.step == 2:
                        workers = [str(one.pid) for one in multiprocessing.active_children()]
                        os.system(f"kill {' '.join(workers)}; sleep 1")
                    if checkpoints.step == 20:
                        os.kill(os.getpid(), signal.SIGTERM)
                    checkpoints.after_step()
    """)
    stopped = shell(f"podrun run python {program} {tmp_path}/saved", code=143).stderr
    assert stopped.endswith("after step 21, which is saved\n")


def test_what_each_instance_had_of_its_own_cannot_go_to_other_instances(shell, script, tmp_path):
    program = script("""
        import sys
        import podrun

        own = {"value": 0}
        with podrun.Checkpoints(sys.argv[1], {"own": own}):
            own["value"] += eval(sys.argv[2]) * (1 + podrun.init().instance)
    """)
    for name, value in [("count", 1), ("seconds", 0.5)]:
        shell(f"podrun run -n 2 python {program} {tmp_path}/{name} {value}")
    refused = shell(f"podrun run python {program} {tmp_path}/count 1", code=1).stderr
    assert "had its own own['value'], which cannot be shared out anew; resume on 2" in refused
    warned = shell(f"podrun run python {program} {tmp_path}/seconds 0.5").stderr
    assert "warning: each of the 2 instances that saved had its own own['value']" in warned
    assert "had its own" in shell("podrun status last --json").stdout


def test_a_signal_saves_the_last_step_of_an_epoch_and_a_stream_goes_on(shell, tmp_path):
    unbroken = shell(f"{PROGRAM} {tmp_path}/unbroken stream").stdout
    program = f"{PROGRAM} {tmp_path}/broken stream"
    stopped = shell(f"podrun run -n 2 {program} SIGINT 3", code=130).stderr
    assert stopped.endswith("so the job stopped after step 3, which is saved\n")
    assert "Traceback" not in stopped
    restarted = shell(f"podrun run --no-tags -r 3 --restarts 1 {program} SIGTERM 8")
    assert "resuming after step 8" in restarted.stderr
    assert restarted.stdout == unbroken


def test_a_plain_backward_pass_keeps_what_it_has_accumulated(shell, script, tmp_path):
    program = script("""
        import sys, torch, podrun.torch

        torch.manual_seed(0)
        model, batches = torch.nn.Linear(4, 1), torch.randn(9, 2, 4)

        def train(directory, last, period=3):
            own = torch.nn.Linear(4, 1)
            own.load_state_dict(model.state_dict())
            state = {"model": own, "optimizer": torch.optim.SGD(own.parameters(), 0.1)}
            with podrun.Checkpoints(f"{sys.argv[1]}/{directory}", state, every=1) as checkpoints:
                for step in range(checkpoints.step, last):
                    own(batches[step]).square().mean().backward()
                    if step % period == period - 1:
                        state["optimizer"].step()
                        state["optimizer"].zero_grad()
                    checkpoints.after_step()
            return podrun.torch.weights_hash(own)

        train("broken", 4)
        print(train("broken", 9), train("unbroken", 9), train("control", 9, period=1))
    """)
    resumed, unbroken, control = shell(f"python {program} {tmp_path}").stdout.split()
    assert resumed == unbroken != control
