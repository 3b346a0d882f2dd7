"""The MPI engine and transport, and a bare mpirun, with Open MPI 4.1 and 5."""

import os
import signal

import pytest
from cluster import eventually
from support import (
    DEMO,
    FAMILY,
    OPEN_MPI,
    SUMS,
    TORCH,
    await_no_process,
    cause,
    on_one_machine,
    pid_of,
    python,
    started,
)

MPI4PY = """
    from mpi4py import MPI
    world = MPI.COMM_WORLD
    names = world.gather(MPI.Get_processor_name())
    if world.rank == 0:
        print(*names, MPI.get_vendor()[1][0])
"""


@pytest.fixture(params=OPEN_MPI)
def version(request):
    return request.param


@pytest.fixture
def run(version, cluster):
    yield lambda line, **options: cluster.login.run(f"{OPEN_MPI[version]} {line}", **options)
    await_no_process(*cluster.everyone)


@pytest.mark.parametrize(
    "layout",
    [
        "--engine mpi -H node0,node1",
        "--engine mpi -H node[0-2] -n 4 -r 7",
        "--engine mpi -H login,node2:2 --transport tcp",
        "--transport mpi",
    ],
)
def test_the_demo_gives_the_hash_of_one_machine(layout, run):
    assert run(f"{DEMO} {layout}").stdout == on_one_machine(DEMO)


@pytest.mark.long
def test_pytorch_gives_the_hash_of_one_machine(version, run):
    layout = {"4": "-H node0,node1 -r 3", "5": "-H node[0-2] -r 4"}[version]
    done = run(f"podrun run --no-tags --engine mpi {layout} {TORCH}")
    assert done.stdout == on_one_machine(TORCH)


def test_mpi_itself_carries_the_data(run):
    """Without its own TCP, Open MPI has no way between these hosts."""
    line = f"podrun run --no-tags -n 3 {SUMS}"
    crippled = "podrun run --no-tags -n 3 --engine mpi -H node0,node1 -x OMPI_MCA_btl=^tcp"
    assert "MPI_" in run(f"{crippled} {SUMS}", code=None).stderr
    assert run(f"{crippled} --transport tcp {SUMS}").stdout == on_one_machine(line)


@pytest.mark.parametrize("first", ["import podrun; podrun.init()", "from mpi4py import MPI"])
def test_instances_are_ranks_whoever_starts_mpi(first, version, run, cluster):
    program = python(cluster, f"\n    {first}{MPI4PY}    import podrun; podrun.init().barrier()")
    done = run(f"podrun run --no-tags --engine mpi -H node1:2,node0 {program}")
    assert (done.stdout, done.stderr) == (f"node1 node1 node0 {version}\n", "")


@pytest.mark.parametrize("engine", ["ssh", "mpi"])
def test_all_hosts_get_one_hash_seed(engine, cluster):
    line = f"podrun run --no-tags --engine {engine} -H node0,node1 printenv PYTHONHASHSEED"
    assert cluster.login.run(f"{line}; PYTHONHASHSEED=5 {line}").stdout.split() == list("0055")


def test_a_program_that_loads_mpi_under_another_engine_is_told(cluster):
    refused = cluster.login.run(f"podrun run -H node0,node1 {python(cluster, MPI4PY)}", code=1)
    assert "RuntimeError: MPI.COMM_WORLD holds only this instance" in refused.stderr
    program = python(
        cluster, "from mpi4py import MPI; assert MPI.COMM_SELF.allreduce(1) == MPI.COMM_WORLD.size"
    )
    cluster.login.write(
        "ranks.c", "#include <mpi.h>\nint main() { MPI_Init(0, 0); MPI_Finalize(); }"
    )
    cluster.login.run("mpicc ranks.c -o ranks")
    for line, is_told in [(program, True), ("./ranks", True), ("python -c 0", False)]:
        done = cluster.login.run(f"podrun run -H node0,node1 {line}")
        assert done.stderr.count("`--engine mpi`") == is_told
    # Only its memory shows it here.
    unseen = python(cluster, "from mpi4py import MPI; import time; time.sleep(999)")
    line = f"exec podrun run -H node0,node1 --stall-warning 4 env -u PODRUN_MPI_FLAG {unseen}"
    job = cluster.login.start(line)
    eventually(lambda: "`--engine mpi`" in job.stderr)
    job.signal(signal.SIGTERM)
    job.finish(143)


@pytest.mark.parametrize(
    ("ending", "code", "expected"),
    [
        ("job.barrier(); 1 / 0", 1, "instance 2 on host node1 exited with code 1"),
        (
            "job.barrier(); MPI.COMM_WORLD.Abort(7)",
            7,
            "instance 2 on host node1 exited with code 7",
        ),
        ("job.barrier(); sys.exit()", 1, "instance 2 left the job while instance"),
    ],
)
def test_one_failure_is_the_one_cause(ending, code, expected, run, cluster):
    source = f"""
        import sys, podrun
        job = podrun.init()
        from mpi4py import MPI
        if job.instance == 2:
            {ending}
        job.barrier()
        job.barrier()
    """
    line = f"podrun run --engine mpi -H node0:2,node1 {python(cluster, source)}"
    assert expected in cause(run(line, code=code))


def test_mistakes_are_named(run, cluster):
    line = "podrun run --engine mpi -H node0,node1"
    raising = "from mpi4py import MPI; MPI.COMM_WORLD.rank and 1 / 0; MPI.COMM_WORLD.barrier()"
    done = run(f"{line} python -c '{raising}'", code=1)
    assert cause(done) == "instance 1 on host node1 exited with code 1"
    # Version 4.1 garbles its ranks' messages at times, so these are mpirun's own.
    talkative = f"OMPI_MCA_plm_base_verbose=10 PRTE_MCA_plm_base_verbose=10 {line}"
    assert "the last output of Open MPI" in run(f"{talkative} false", code=1).stderr
    assert run(f"{talkative} true").stderr == ""
    assert "--transport tcp" in run(f"{line} sh -c '{SUMS} && {SUMS}'", code=1).stderr
    assert "one machine" in cause(run(f"{line},10.77.0.10 true", code=2))


def test_it_works_with_only_ipv6(version, make_cluster):
    line = f"{OPEN_MPI[version]} {DEMO} --engine mpi -H node0,node1"
    assert make_cluster(2, ipv6=True).login.run(line).stdout == on_one_machine(DEMO)


def test_one_that_exits_before_mpi_starts_is_named(run, cluster):
    program = python(cluster, "import os, podrun\nif os.environ['RANK'] == '0': podrun.init()")
    why = cause(run(f"podrun run --engine mpi -H node0,node1 {program}", code=1))
    assert why.startswith("instance 1 exited with code 0 too early")


def test_nothing_of_open_mpi_outlives_the_launcher_or_holds_up_a_result(version, cluster):
    line = f"{OPEN_MPI[version]} exec podrun run --engine mpi -H node0,node1"
    job = started(cluster.login.start(f"{line} {FAMILY}"), 2)
    job.signal(signal.SIGKILL)
    job.finish(-9)
    await_no_process(*cluster.everyone)

    job = cluster.login.start(f"{line} sh -c 'echo up; until rm hung$RANK; do sleep .1; done'")
    started(job, 2)
    os.kill(pid_of(cluster["node0"], "--map-by"), signal.SIGSTOP)
    cluster.login.run("touch hung0 hung1")
    job.finish()
    await_no_process(*cluster.everyone)


def test_the_library_starts_under_a_bare_mpirun(version, cluster):
    program = SUMS.replace("python", "$(which python)")
    options = "--mca btl_tcp_if_include eth0 -H node0:2,node1:2 --map-by"
    for mapping in ["slot", "node"]:
        done = cluster["node0"].run(
            f"{OPEN_MPI[version]}\n$(which mpirun) {options} {mapping} --bind-to none {program}"
        )
        assert done.stdout == on_one_machine(f"podrun run --no-tags -n 4 {SUMS}")
