"""Real Slurm on a cluster: slurmctld on login, and slurmd, with two CPUs and GPUs, on each node."""

import contextlib
import os
import secrets
import signal
from pathlib import Path

from command import eventually

# The state is in /run and the logs are in /var/log, which each host has for itself.
_CONFIG = """\
ClusterName=test
SlurmctldHost=login({login})
SlurmUser=root
AuthType=auth/munge
StateSaveLocation=/run/slurm/state
SlurmdSpoolDir=/run/slurm/spool
SlurmctldPidFile=/run/slurm/slurmctld.pid
SlurmdPidFile=/run/slurm/slurmd.pid
SlurmctldLogFile=/var/log/slurmctld.log
SlurmdLogFile=/var/log/slurmd.log
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/{tracking}
TaskPlugin=task/affinity
JobAcctGatherType=jobacct_gather/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=10
JobRequeue=1
# A requeued job waits until its old credential has expired.
AuthInfo=cred_expire=5
# Only this scheduler starts heterogeneous jobs.
SchedulerType=sched/backfill
SchedulerParameters=bf_interval=1,sched_interval=1,sched_min_interval=0,batch_sched_delay=0
GresTypes=gpu
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=all Nodes=ALL Default=YES MaxTime=INFINITE State=UP
PartitionName=urgent Nodes=ALL PriorityTier=2 MaxTime=INFINITE State=UP
"""
# Slurm takes any device for a GPU.
_GPUS = "Name=gpu Type=big File=/dev/zero\nName=gpu Type=big File=/dev/full\n"
# Each node gets a freezer cgroup for itself, since Slurm names its cgroups by job alone.
_FREEZERS = Path("/sys/fs/cgroup/freezer")
_CGROUPS = "CgroupPlugin=cgroup/v1\nCgroupMountpoint=/run/cgroup\n"


class Slurm:
    """While entered, the user can run sbatch, srun and the rest on any host of `cluster`.

    `settings` are further lines for slurm.conf. `tracking` is how Slurm finds a step's processes.
    With `linuxproc` it sends SIGTERM to all of them. With `cgroup` it sends that to the batch
    script alone, and SIGKILL to the others when the script has ended.
    """

    def __init__(self, cluster, *settings, tracking="linuxproc"):
        self._cluster = cluster
        self._settings = settings
        self._tracking = tracking
        self._freezer = _FREEZERS / f"podrun-test-{secrets.token_hex(4)}"
        self._daemons = []

    def __enter__(self):
        try:
            self._start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        while self._daemons:
            daemon = self._daemons.pop()
            daemon.signal(signal.SIGKILL)
            daemon.finish(None)
        for folder, _, _ in os.walk(self._freezer, topdown=False):
            eventually(lambda folder=folder: _is_removed(folder))

    def _start(self):
        login, nodes = self._cluster.login, self._cluster.hosts
        lines = [
            f"NodeName={one.name} NodeAddr={one.address} CPUs=2 Gres=gpu:big:2" for one in nodes
        ]
        if ":" in login.address:
            lines.append("CommunicationParameters=EnableIPv6,DisableIPv4")
        config = _CONFIG.format(login=login.address, tracking=self._tracking)
        config += "\n".join([*lines, *self._settings, ""])
        key = secrets.token_hex(32)
        for host in self._cluster.everyone:
            host.write("/etc/slurm/slurm.conf", config, root=True)
            host.write("/etc/slurm/gres.conf", _GPUS, root=True)
            host.write("/run/munge/key", key, 0o600, root=True)
            files = "--key-file=key --seed-file=seed --pid-file=pid"
            self._daemon(
                host,
                "mkdir -p /run/slurm/{state,spool} && cd /run/munge && rm -f munge.socket* && "
                f"exec munged --foreground {files}",
            )
        for host in self._cluster.everyone:
            self._wait(host.path("/run/munge/munge.socket.2").exists)
        self._daemon(login, "exec slurmctld -D -c")
        # A client that finds the port closed sleeps for a second or more.
        self._wait(lambda: login.run("ss -Hltn sport = :6817").stdout)
        for node in nodes:
            if self._tracking == "cgroup":
                node.write("/etc/slurm/cgroup.conf", _CGROUPS, root=True)
                own, seen = self._freezer / node.name, "/run/cgroup/freezer"
                node.run(f"mkdir -p {own} {seen} && mount -n --bind {own} {seen}", root=True)
            self._daemon(node, "exec slurmd -D")
        self._wait(lambda: login.run("sinfo -h -o %t").stdout.split() == ["idle"])

    def _daemon(self, host, line):
        self._daemons.append(host.start(line, root=True))

    def _wait(self, condition):
        def check():
            for daemon in self._daemons:
                assert daemon.running(), f"`{daemon.line}` ended\n{daemon.stderr}"
            return condition()

        eventually(check)


def _is_removed(cgroup):
    """It cannot be while a step is still ending."""
    with contextlib.suppress(OSError):
        os.rmdir(cgroup)
    return not os.path.exists(cgroup)
