"""Python and PyTorch programs under the launcher."""

import re
import time

import pexpect
import pytest


def terminal(line):
    return pexpect.spawn(line, encoding="utf-8", timeout=120)


def exit_code(session):
    session.expect(pexpect.EOF)
    session.close()
    return session.exitstatus


def test_the_one_that_raises_is_the_cause_even_if_its_gloo_peers_die_first(shell, script):
    program = script("""
        import atexit, os, sys, time, traceback
        import torch, torch.distributed as dist

        dist.init_process_group("gloo")
        dist.barrier()
        if dist.get_rank() == 2:
            dist.destroy_process_group()
            atexit.register(time.sleep, 5)
            raise ValueError("a bad batch")
        try:
            dist.all_reduce(torch.ones(9))
        except RuntimeError:
            traceback.print_exc()
            os._exit(8)
    """)
    report = shell(f"podrun run -n 4 --output-from 0 python {program}", code=1).stderr
    *_, last_line, cause = report.splitlines()
    assert "ValueError: a bad batch" in last_line
    assert cause.startswith("podrun: error: instance 2 on host")


@pytest.mark.long
def test_a_thread_of_gloo_that_frees_a_tensor_late_does_not_abort_the_exit(shell, script):
    program = script("""
        import atexit, sys, time
        import torch, torch.distributed as dist, podrun_hooks.torch

        assert "torch.distributed.distributed_c10d" not in podrun_hooks._after
        dist.init_process_group("gloo")
        dist.barrier()
        # Any exit function that gives up the GIL may hide the fault.
        atexit._clear()
        if "patched" in sys.argv:
            podrun_hooks.torch.await_gloo_at_exit(None)

        @atexit.register
        def keep_the_gil_until_the_call_is_over():
            dist.all_reduce(torch.ones(1 << 24), async_op=True)
            sys.setswitchinterval(1000)
            end = time.monotonic() + 3
            while time.monotonic() < end:
                pass
    """)
    assert "terminate called" in shell(f"podrun run -n 2 python {program}", code=134).stderr
    shell(f"podrun run -n 2 python {program} patched")


def test_a_reason_that_one_instance_has_before_it_joins_reaches_the_record(shell, script, own_home):
    program = script("""
        import os, podrun
        from podrun._training import consistency, messages

        if os.environ["RANK"] == "1":
            messages.not_repeatable("a coin was tossed")
        consistency.check_equal(podrun.init(), "nothing", "")
    """)
    assert shell(f"podrun run -n 2 python {program}").stderr.count("a coin was tossed") == 1
    assert "not repeatable: a coin was tossed" in shell("podrun status last").stdout


def test_jax_distributed_needs_no_arguments_and_an_exception_ends_its_job(shell):
    done = shell("podrun run -n 2 --grace 0.1 python tests/programs/own_jax.py raise", code=1)
    assert "[0] of 2: [0 1]" in done.stdout
    assert "podrun: error: instance 1 " in done.stderr.splitlines()[-1]


def test_python_prints_at_once_and_ctrl_c_reaches_it(script):
    program = script("""
        import time
        try:
            print("training")
            time.sleep(999)
        except KeyboardInterrupt:
            print("saved")
    """)
    session = terminal(f"podrun run -n 2 --grace 999 python {program}")
    for _ in range(2):
        session.expect(r"\[[01]\] training")
    session.sendintr()
    assert exit_code(session) == 130
    assert session.before.count("saved") == 2
    assert "podrun: stopping; another Ctrl-C kills the job" in session.before


def test_pdb_works_in_each_instance_in_turn_and_is_no_stall(script):
    program = script("""
        import os
        answer = 40 + int(os.environ["RANK"])
        if answer > 40:
            breakpoint()
            answer += 100
        print("done", answer)
    """)
    session = terminal(f"podrun run -n 3 --output-from 0 --stall-timeout 2 python {program}")
    seen = []
    for _ in range(2):
        session.expect(r"\[(\d)\] \(Pdb\) ")
        seen.append(instance := int(session.match[1]))
        time.sleep(3)
        session.sendline("next")
        session.expect_exact(f"[{instance}] -> print(")
        session.sendline("p answer")
        session.expect_exact(f"14{instance}")
        session.sendline("continue")
        session.expect_exact(f"done 14{instance}")
    assert (sorted(seen), exit_code(session)) == ([1, 2], 0)


def test_a_debugger_without_input_says_so(shell, script):
    program = script("import os; os.environ['RANK'] == '1' and breakpoint(); pass\npass")
    assert "the debugger has no input" in shell(f"podrun run -n 2 python {program}", code=1).stderr


def test_pdb_works_in_instance_0_on_a_terminal(script):
    program = script("""
        import os
        answer = 41
        if os.environ["RANK"] == "0":
            breakpoint()
        print("done")
    """)
    session = terminal(f"podrun run -n 2 python {program}")
    session.expect_exact("[0] (Pdb) ")
    session.sendline("p answer + 1")
    session.expect_exact("42")
    session.expect_exact("(Pdb) ")
    session.sendintr()
    session.expect_exact("KeyboardInterrupt")
    session.expect_exact("(Pdb) ")
    session.sendline("continue")
    session.expect_exact("done")
    assert exit_code(session) == 0


def test_a_job_that_reads_the_terminal_obeys_the_shells_job_control():
    session = terminal("env PS1= bash --norc --noediting -i -b")
    session.sendline("podrun run sh -c 'for i in 1 2; do echo ask $i; read a; echo got $a; done' &")
    session.expect_exact("Stopped")
    session.sendline("echo shell $((1 + 1))")
    session.expect_exact("shell 2")
    session.sendline("fg; echo first code $?")
    session.sendline("one")
    session.expect_exact("[0] got one")
    session.expect_exact("[0] ask 2")
    session.sendcontrol("z")
    session.expect(r"first code \d+")
    session.sendline("fg; echo last code $?; exit")
    session.sendline("two")
    session.expect_exact("[0] got two")
    session.expect_exact("last code 0")
    assert exit_code(session) == 0


def test_a_script_has_its_terminal_back_after_a_job_that_read_it():
    session = terminal(
        """sh -c 'podrun run sh -c "read a; echo job \\$a"; read b; echo script $b'"""
    )
    session.sendline("one\ntwo")
    session.expect_exact("[0] job one")
    session.expect_exact("script two")
    assert exit_code(session) == 0


def test_the_port_is_free_for_the_program_to_bind(shell, script):
    program = script("""
        import os, socket
        socket.socket().bind((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))
        print("bound")
    """)
    assert shell(f"podrun run python {program}").stdout == "[0] bound\n"


def test_the_demo_draws_a_bar_on_a_terminal():
    session = terminal("podrun demo")
    assert exit_code(session) == 0
    # The result comes through another pipe than the bar, and may overtake its last frames.
    assert re.search(r"\[#+-+\] epoch 15/30.*\[#+\] epoch 30/30", session.before, re.DOTALL)
    assert session.before.count("\n") < 5
    assert re.search(r"accuracy=0\.9\d+ weights=[0-9a-f]{64}\r\n", session.before)


def test_popdist_knows_its_place_under_another_launcher(shell):
    getters = ["isPopdistEnvSet", "getInstanceIndex", "getNumInstances", "getLocalInstanceIndex"]
    line = f"python -c 'from popdist import *; print({'(), '.join(getters)}())'"
    assert shell(line).stdout == "False 0 1 0\n"
    assert shell(f"RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 {line}").stdout == "True 5 8 1\n"


def test_a_pass_that_is_left_open_is_closed_before_python_shuts_down(shell, script):
    program = script("""
        import sys, numpy, podrun.jax

        class Stream:
            def __iter__(self):
                try:
                    while True:
                        yield numpy.ones(2)
                finally:
                    print("too late" if sys.is_finalizing() else "in time")

        batches = iter(podrun.jax.Loader(Stream(), micro_batch_size=1))
        next(batches)
    """)
    assert shell(f"python {program}").stdout.splitlines()[-1] == "in time"
