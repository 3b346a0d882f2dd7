"""Says what the figures were measured on."""

import re
from importlib.metadata import version
from pathlib import Path

from peers.libraries import CORES, INSTALLED, OPEN_MPI_4, OPEN_MPI_5, output_of


def describe() -> str:
    info = Path("/proc/cpuinfo").read_text()
    fields = dict(re.findall(r"^(model name|cpu family)\s*: (.*)", info, re.MULTILINE))
    processor = fields.get("model name", "an unnamed processor")
    family = [f"family {fields['cpu family']}"] if "cpu family" in fields else []
    traits = {"AVX-512": "avx512f", "a virtual machine": "hypervisor"}
    details = ", ".join(family + [name for name, flag in traits.items() if flag in info])
    open_mpis = [
        re.findall(r"\d+\.\d+\.\d+", output_of([str(mpi.prefix / "bin/mpirun"), "--version"]))[0]
        for mpi in (OPEN_MPI_4, OPEN_MPI_5)
    ]
    marks = {"MPICH": "mpich", "Intel MPI": "intel"}
    peers = [f"Open MPI {' and '.join(open_mpis)}"]
    for name, folder in marks.items():
        peers += [
            f"{name} {mark.name.split('-')[1]}" for mark in INSTALLED.glob(f"{folder}/installed-*")
        ]
    peers += [f"mpi4py {version('mpi4py')}", f"Gloo and torchrun of PyTorch {version('torch')}"]
    return f"{CORES} cores of {processor} ({details}), with {', '.join(peers)}"
