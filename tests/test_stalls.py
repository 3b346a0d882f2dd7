"""Hangs of PyTorch programs. As root, the launcher first gives up all its capabilities."""

import os

import pytest

RUN = "setpriv --bounding-set=-all " * (os.geteuid() == 0) + "podrun run"


def test_plain_ddp_gets_its_stacks_grouped(shell, script):
    program = script("""
        import threading, torch, torch.distributed as dist
        def read_from_a_dead_mount():
            threading.Event().wait()
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        if dist.get_rank() == 1:
            read_from_a_dead_mount()
        model(torch.ones(1)).backward()
    """)
    report = shell(f"{RUN} -n 3 --stall-timeout 5 python {program}", code=124).stderr
    assert report.endswith(
        f"no progress for 5s: instance 1 is asleep at {program}:4 in read_from_a_dead_mount; "
        "instances 0,2 are waiting for instance 1 in PyTorch's backward "
        f"at {program}:9 in <module>\n"
    )
    assert report.count("in _engine_run_backward") == 1


@pytest.mark.parametrize("culprit", ["loop", pytest.param("worker", marks=pytest.mark.long)])
def test_threads_and_workers_that_poll_hide_no_hang(culprit, shell, script):
    program = script("""
        import sys, threading, torch, tqdm

        def hang_in(place):
            if sys.argv[1] == place:
                threading.Event().wait()

        tqdm.tqdm.monitor_interval = 1
        loader = torch.utils.data.DataLoader(
            range(99), num_workers=2, collate_fn=lambda _: hang_in("worker")
        )
        for _ in tqdm.tqdm(loader):
            hang_in("loop")
    """)
    # A worker wakes every 5 s, and so does the loop that waits for it.
    limits = "--stall-timeout 8 --time-limit 120"
    assert "no progress for 8s" in shell(f"{RUN} {limits} python {program} {culprit}", 124).stderr


def test_an_instance_that_exits_before_ddps_start_up_ends_the_job(shell, script):
    program = script("""
        import os, torch.distributed as dist
        if os.environ["RANK"] != "1":
            dist.init_process_group("gloo")
    """)
    assert shell(f"{RUN} -n 3 python {program}", code=1).stderr.endswith(
        "instance 1 exited with code 0 too early: "
        f"instances 0,2 waited for it in init_process_group, at {program}:4 in <module>\n"
    )


def test_one_that_never_reaches_ddps_start_up_is_found_though_the_store_is_polled(shell, script):
    program = script("""
        import os, time, torch.distributed as dist
        if os.environ["RANK"] == "1":
            time.sleep(999)
        dist.init_process_group("gloo")
    """)
    report = shell(f"{RUN} -n 2 --stall-timeout 3 python {program}", code=124).stderr
    assert f"instance 1 is asleep at {program}:4" in report


@pytest.mark.long
def test_an_asynchronous_call_and_a_receive_that_wait_for_each_other_show_their_lines(
    shell, script
):
    program = script("""
        import torch, torch.distributed as dist, podrun.torch
        dist.init_process_group("podrun")
        if dist.get_rank() == 0:
            work = dist.all_reduce(torch.ones(2), async_op=True)
            work.wait()
        dist.recv(torch.ones(3), 0, tag=4)
    """)
    report = shell(f"{RUN} -n 2 --stall-timeout 5 python {program}", code=124).stderr
    assert f"0 is waiting for instance 1 in all_reduce(2 x f32, sum) at {program}:5" in report
    assert f"1 is waiting for instance 0 in recv(3 x f32, tag 4) at {program}:7" in report


def test_a_branch_taken_alone_shows_each_sides_line(shell, script):
    program = script("""
        import numpy, podrun
        job = podrun.init()
        if job.instance == 1:
            job.all_reduce(numpy.ones(2))
        job.barrier()
    """)
    assert (
        f"instance 0 in barrier at {program}:6, "
        f"instance 1 in all_reduce(2 x f64, sum) at {program}:5;"
    ) in shell(f"{RUN} -n 2 python {program}", code=1).stderr
