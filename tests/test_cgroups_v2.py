"""--memory-limit on a kernel with cgroups v2 alone: User Mode Linux, which runs as a process."""

import shutil
import sys

import pytest

pytestmark = pytest.mark.long

BOOT = """\
mount -t proc proc /proc; mount -t sysfs sysfs /sys; mount -t cgroup2 none /sys/fs/cgroup
mount -t tmpfs none /run; ip link set lo up
export PODRUN_HOME=/run/podrun GROUP=/sys/fs/cgroup/scope
echo +memory >/sys/fs/cgroup/cgroup.subtree_control; mkdir $GROUP; echo $$ >$GROUP/cgroup.procs
"""
JOBS = """
limited() { PODRUN_CLAIM_SCOPE="$*" podrun run --no-tags --memory-limit 50M "$@"; }
limit='cat /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)/memory.max'
mkfifo /run/up /run/end
limited sh -c "echo >/run/up; cat /run/end; $limit" &
cat /run/up >/dev/null
limited sh -c "$limit"
limited sh -c 'head -c 99M /dev/zero | tail; exit 3' 2>&1 >/dev/null | grep -o 'passed its limit'
: >/run/end; wait
cat /proc/self/cgroup $GROUP/cgroup.subtree_control; find $GROUP -mindepth 1 -type d
"""
DELEGATE = f"""{sys.executable} -Sc "import os; os.setxattr('$GROUP', 'user.delegate', b'1')"; """
CONTAINER = """unshare --cgroup --mount bash -c 'umount /sys/fs/cgroup
    mount -t cgroup2 none /sys/fs/cgroup; GROUP=/sys/fs/cgroup; . ./jobs'"""


@pytest.fixture
def boot(shell, tmp_path):
    """Runs lines as the first process of that kernel, in a cgroup that has processes."""

    def run(lines):
        path = f"{shutil.which('podrun').removesuffix('/podrun')}:/usr/bin:/usr/sbin"
        (tmp_path / "jobs").write_text(JOBS)
        (init := tmp_path / "init").write_text(
            f"#!/bin/bash\nexport PATH={path}; cd {tmp_path}\n{BOOT}\n"
            f"({lines}\n) >out 2>&1; sync; echo o >/proc/sysrq-trigger; sleep 999\n"
        )
        init.chmod(0o755)
        root = f"rootfstype=hostfs rootflags=/ rw init={init}"
        shell(f"setsid -w linux.uml mem=512M {root} con=null uml_dir={tmp_path}")
        return (tmp_path / "out").read_text().splitlines()

    return run


@pytest.mark.parametrize(
    ("lines", "own"),
    [(DELEGATE + ". ./jobs", "/scope"), (CONTAINER, "/")],
    ids=["unit", "container"],
)
def test_the_kernel_limits_jobs_side_by_side_and_the_last_leaves_all_as_it_was(lines, own, boot):
    limit = str(50 << 20)
    assert boot(lines) == [limit, "passed its limit", limit, f"0::{own}"]


def test_a_cgroup_that_is_not_delegated_is_left_alone(boot):
    assert boot("podrun run --no-tags --memory-limit 50M cat /proc/self/cgroup") == ["0::/scope"]
