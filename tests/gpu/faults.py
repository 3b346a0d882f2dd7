"""Breaks jobs that compute on GPUs: each must name its cause, lose no work and leave no process."""

import subprocess
import tempfile
import time
from pathlib import Path

from checks import PROGRAMS, check, command, each, environment, launch

START = "import os, time, torch, podrun.torch; job = podrun.init(); x = torch.ones(3).cuda(); "


def ends(done, code, *texts):
    """Returns a verdict, and the job's last words."""
    is_met = done.returncode == code and all(one in done.stderr for one in texts)
    return is_met, done.stderr.splitlines()[-1] if is_met else done.stderr[-3000:]


def on_last(two, code):
    return launch(two, "-c", f"{START}job.instance and ({code}); job.barrier()")


def a_killed_job_resumes_on_another_layout(two):
    with tempfile.TemporaryDirectory() as folder:

        def train(layout, name, *fault):
            program = PROGRAMS / "resumable.py", f"{folder}/{name}", "indexed", *fault
            return launch(f"-x DEVICE=cuda {layout}", *program)

        jobs = [("-n 1", "unbroken"), (two, "broken", "SIGKILL", 5)]
        unbroken, killed = each(lambda one: train(*one), jobs)
        stopped, last = train("-n 1", "broken", "SIGTERM", 8), train(two, "broken")
    codes = [one.returncode for one in (unbroken, killed, stopped, last)]
    is_met = codes == [0, 137, 143, 0] and "resuming after step 8" in last.stderr
    details = f"{codes} {unbroken.stdout.strip()} {last.stdout.strip()}"
    return is_met and last.stdout == unbroken.stdout, details if is_met else details + last.stderr


def a_full_gpu_is_named(two):
    done = on_last(two, "torch.empty(1 << 42, device='cuda')")
    return ends(done, 1, "podrun: error: instance 1", "GPU")


def a_failed_kernel_is_blamed_on_its_instance(two):
    done = on_last(two, "x[x.long() * 9].sum().item()")
    return ends(done, 1, "podrun: error: instance 1", "device-side assert")


def a_kernel_that_hangs_is_a_stall(two):
    # It counts clock cycles, for about a minute.
    hang = "torch.cuda._sleep(10**11), torch.cuda.synchronize()"
    done = on_last(f"{two} --stall-timeout 15", hang)
    return ends(done, 124, "waiting for instance 1", "in synchronize")


def a_gpu_serves_one_job_and_is_free_after_sigkill(_):
    variables = environment()
    line = command("-n auto", "-c", f"{START}print(os.getpid()); time.sleep(300)")
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True, env=variables) as first:
        instance = Path("/proc", first.stdout.readline().strip())
        second = launch("-n 1", "-c", "pass", variables=variables)
        first.kill()
    deadline = time.monotonic() + 20
    while instance.exists() and time.monotonic() < deadline:
        time.sleep(0.1)
    third = launch("-n 1 --wait", "-c", START, variables=variables)
    return second.returncode and not (instance.exists() or third.returncode), second.stderr.strip()


def a_script_for_torchrun_runs_on_nccl(_):
    code = """if True:
        import os, torch, torch.distributed as dist
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).cuda())
        model(torch.ones(1, 4).cuda()).sum().backward()
        assert model.module.weight.grad.tolist() == [[1] * 4]
        dist.destroy_process_group()
    """
    done = launch("-n auto", "-c", code)
    return not done.returncode, done.stderr[-3000:]


def check_all(two):
    """`two` is a layout with two instances."""

    def check_one(case):
        is_met, details = case(two)
        check(is_met, case.__name__.replace("_", " "), details)

    each(check_one, [one for name, one in globals().items() if name.startswith("a_")])
