"""The peers: where they are installed, and the settings that make each fastest."""

import functools
import os
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = Path(__file__).with_name("programs")
INSTALLED = ROOT / "target/peers"
PODRUN = str(ROOT / "target/release/podrun")
CORES = len(os.sched_getaffinity(0))
# A peer that hangs must not hang the benchmark.
PATIENCE_SECS = 600


def output_of(command: list[str], patience_secs: int | None = PATIENCE_SECS) -> str:
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe) as process:
        try:
            output, complaint = process.communicate(timeout=patience_secs)
        finally:
            process.terminate()
    if process.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{output.decode()}{complaint.decode()}")
    return output.decode()


def podrun_run(instances: int) -> list[str]:
    return [PODRUN, "run", "--no-tags", "-n", str(instances)]


@dataclass(frozen=True)
class Mpi:
    name: str
    prefix: Path
    options: str
    """Of `mpiexec`, always."""
    variables: str
    """For a job with a core for each rank."""
    when_crowded: str
    settings: dict[str, dict[str, str]] = field(default_factory=dict)
    """For each collective, more variables that beat the defaults at some size."""
    library: str = "libmpi.so.12"

    def launcher(self, ranks: int, program: str = "mpiexec") -> list[str]:
        return [str(self.prefix / "bin" / program), *self.options.split(), "-n", str(ranks)]

    def job(self, ranks: int, more: str = "") -> list[str]:
        variables = f"{self.variables} {self.when_crowded * (ranks > CORES)} {more}".split()
        paths = [f"LD_LIBRARY_PATH={self._folders()[1]}", f"MPI4PY_LIBMPI={self.library}"]
        return ["env", *paths, *variables, *self.launcher(ranks)]

    def _folders(self) -> tuple[Path, Path]:
        """Those of the headers, and of the library."""
        own = next(self.prefix.glob("lib/*-linux-gnu/openmpi"), self.prefix)
        return own / "include", own / "lib"


@functools.cache
def _compiled(name: str, headers: Path, folder: Path) -> str:
    program = str(INSTALLED / f"collectives-{name.replace(' ', '-')}")
    linking = [f"-L{folder}", f"-Wl,-rpath,{folder}", "-lmpi"]
    source = str(PROGRAMS / "collectives.c")
    output_of(["cc", "-O3", "-march=native", f"-I{headers}", "-o", program, source, *linking])
    return program


def compiled(mpi: Mpi) -> str:
    """programs/collectives.c, for this library."""
    return _compiled(mpi.name, *mpi._folders())


def _open_mpi(name: str, prefix: Path, btl: str, binding: str) -> Mpi:
    tuned = "OMPI_MCA_coll_tuned_"
    ring = f"{tuned}use_dynamic_rules=1 {tuned}allreduce_algorithm=5"
    ring += f" {tuned}allreduce_algorithm_segmentsize={256 << 10}"
    two_copies = "OMPI_MCA_btl_vader_single_copy_mechanism=none OMPI_MCA_smsc=^cma"
    either = {"two copies": two_copies}
    return Mpi(
        name,
        prefix,
        "--oversubscribe" + " --allow-run-as-root" * (os.geteuid() == 0),
        # It binds to cores, and copies once, by default.
        f"OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,{btl}",
        f"OMPI_MCA_mpi_yield_when_idle=1 {binding}=core:overload-allowed",
        {
            "all-reduce": {
                "segmented ring": ring,
                "ring, two copies": f"{ring} {two_copies}",
                **either,
            },
            "broadcast": either,
            "all-gather": either,
        },
        "libmpi.so.40",
    )


OPEN_MPI_4 = _open_mpi("Open MPI 4.1", Path("/usr"), "vader", "OMPI_MCA_hwloc_base_binding_policy")
OPEN_MPI_5 = _open_mpi(
    "Open MPI 5", ROOT / "target/openmpi5", "sm", "PRTE_MCA_hwloc_default_binding_policy"
)
MPICH = Mpi(
    "MPICH",
    INSTALLED / "mpich",
    "",
    "HYDRA_BINDING=core UCX_TLS=self,sm",
    "MPIR_CVAR_CH4_PROGRESS_THROTTLE=1 MPIR_CVAR_CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT=1 "
    "MPIR_CVAR_POLLS_BEFORE_YIELD=1 MPIR_CVAR_POSIX_POLL_FREQUENCY=1",
)
INTEL_MPI = Mpi(
    "Intel MPI",
    INSTALLED / "intel",
    "",
    f"I_MPI_ROOT={INSTALLED}/intel I_MPI_FABRICS=shm",
    "I_MPI_THREAD_YIELD=2 I_MPI_SPIN_COUNT=1 I_MPI_PIN=0",
    {"all-reduce": {"ring": "I_MPI_ADJUST_ALLREDUCE=8"}},
)
# Intel's runs on x86-64 only.
MPIS = [OPEN_MPI_4, OPEN_MPI_5, MPICH, *[INTEL_MPI] * (os.uname().machine == "x86_64")]
