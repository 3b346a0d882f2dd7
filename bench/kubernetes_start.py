"""Measures the time from the command to a job's first step on Kubernetes, and prints a table.

The cluster is that of tests/hosts/kubernetes.py, so it needs root and `scripts/setup`.
"""

import argparse
import importlib
import sys
import time
from typing import Any

from peers.figures import with_spread
from peers.libraries import ROOT

sys.path.insert(0, str(ROOT / "tests" / "hosts"))
harness, control_plane = map(importlib.import_module, ["cluster", "kubernetes"])

STEP = "import numpy, podrun; podrun.init().all_reduce(numpy.ones(1)); print(1)"
BARE_JOB = """
apiVersion: batch/v1
kind: Job
metadata: {{name: bare}}
spec:
  completionMode: Indexed
  completions: {count}
  parallelism: {count}
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: a
          image: trainer
          command: [python, -uc, "import numpy, podrun, time; print(1); time.sleep(99)"]
"""


def with_podrun(kubernetes: Any, count: int) -> tuple[float, float]:
    """The seconds until all have made a step, and from then until nothing is left."""
    start = time.perf_counter()
    line = f'podrun run --no-tags --image trainer --num-hosts {count} python -c "{STEP}"'
    job = kubernetes.user.start(line)
    harness.eventually(lambda: job.stdout.count("1") == count or not job.running())
    stepped = time.perf_counter()
    job.finish()
    return stepped - start, time.perf_counter() - stepped


def bare(kubernetes: Any, count: int) -> float:
    """The seconds until a plain Job's pods have made the same imports, and have met nobody."""
    start, pods = time.perf_counter(), kubernetes.kubelet.pods
    kubernetes.user.run("kubectl create --filename -", input=BARE_JOB.format(count=count))
    harness.eventually(lambda: sum(bool(pod.log()) for pod in [*pods.values()]) == count)
    secs = time.perf_counter() - start
    kubernetes.user.run("kubectl delete job bare --wait=false")
    harness.eventually(lambda: not kubernetes.objects())
    return secs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pods", nargs="+", type=int, default=[2, 16])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print("| pods | to the first step, s | a bare Job to its imports, s | to the end, s |")
    print("|--:|--:|--:|--:|")
    try:
        with harness.Cluster(1) as cluster, control_plane.Kubernetes(cluster) as kubernetes:
            for count in options.pods:
                rounds = [
                    (*with_podrun(kubernetes, count), bare(kubernetes, count))
                    for _ in range(options.rounds)
                ]
                first, end, plain = (with_spread(list(one)) for one in zip(*rounds, strict=True))
                print(f"| {count} | {first} | {plain} | {end} |")
    except harness.NoRights as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
