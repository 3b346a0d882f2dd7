"""Namespaces that end with the process that made them, and a host's view of the file system."""

import contextlib
import ctypes
import os
import signal
import stat
import subprocess
from pathlib import Path
from shlex import quote

ROOT_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
# What each host has for itself, and the folder's mode.
_PRIVATE = {
    "/home": "755",
    "/mnt": "755",
    "/run": "755",
    "/var/log": "755",
    "/tmp": "1777",
    "/var/tmp": "1777",
    "/dev/shm": "1777",
}


class NoRights(Exception):
    """This process may not make the namespaces of a cluster."""


class Namespaces:
    """New namespaces, set up by a shell script, which starts from the mounts of `parent`.

    Their first process reads a pipe from this one, so they end with it, however it ends.
    """

    def __init__(self, script, parent=None):
        lines = [
            # The outer /proc gives the pid as the test process sees it.
            "read -r pid _ </proc/self/stat",
            "umask 022",
            script,
            "echo $pid",
            # The kernel reaps the orphans of an init that ignores SIGCHLD.
            "exec env --ignore-signal=CHLD cat",
        ]
        kinds = ["--net", "--uts", "--ipc", "--mount", "--pid"]
        inherit = ["nsenter", f"--target={parent.pid}", "--mount"] if parent else []
        self._holder = subprocess.Popen(
            [
                *inherit,
                "unshare",
                *kinds,
                "--fork",
                "--kill-child",
                "bash",
                "-ec",
                "\n".join(lines),
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd="/",
            env={"PATH": ROOT_PATH},
            text=True,
            start_new_session=True,
        )
        self._children = []
        self._descriptors = []
        self.pid = None

    def wait(self):
        """Waits for the end of the script."""
        pid = self._holder.stdout.readline()
        if not pid:
            error = self._holder.communicate()[1].strip()
            refused = "not permitted" in error or "permission denied" in error.lower()
            raise (NoRights if refused else RuntimeError)(f"cannot make a host: {error}")
        self.pid = int(pid)
        self.identity = os.readlink(f"/proc/{self.pid}/ns/uts")
        # After `kill`, these keep the files readable and let the last packets out.
        kept = ["root", "ns/mnt", "ns/net"]
        self._descriptors = [os.open(f"/proc/{self.pid}/{name}", os.O_RDONLY) for name in kept]
        self.root = Path(f"/proc/{os.getpid()}/fd/{self._descriptors[0]}")

    def enter(self):
        """The start of a command line that runs the rest inside, as a child."""
        return ["nsenter", f"--target={self.pid}", "--net", "--uts", "--ipc", "--mount", "--pid"]

    def popen(self, argv, **options):
        """Runs `argv` inside, with no process in between to get its signals or its exit code."""
        assert self._holder.poll() is None, "this host is gone"
        with _children_in(self.pid):
            child = subprocess.Popen(
                [*self.enter(), "--no-fork", *argv], start_new_session=True, **options
            )
        self._children.append(child)
        return child

    def kill(self):
        """Ends every process inside."""
        if self._holder.poll() is None and self.pid:
            os.kill(self.pid, signal.SIGKILL)
        # An init does not end until all processes of its namespace are reaped.
        while self._children:
            self._children.pop().wait()
        if not self._holder.stdin.closed:
            self._holder.communicate()

    def close(self):
        self.kill()
        # The number of its descriptor will be used again.
        self.root = None
        while self._descriptors:
            os.close(self._descriptors.pop())


def join(namespace):
    """Moves this thread into the namespace of an open file. os.setns came with Python 3.12."""
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0) != 0:
        raise OSError(ctypes.get_errno(), "setns failed")


@contextlib.contextmanager
def _children_in(pid):
    """Meanwhile, this thread's children are born in the PID namespace of `pid`."""
    with open("/proc/self/ns/pid") as ours, open(f"/proc/{pid}/ns/pid") as theirs:
        join(theirs)
        try:
            yield
        finally:
            join(ours)


def own_files(visible, shared):
    """A script that gives a mount namespace its own /etc, /proc, /sys, /home, /tmp and the like.

    Any user can reach the folders `visible`, at their usual paths. `shared` maps further folders to
    where they are to appear.
    """
    visible = sorted({part for folder in visible for part in _open_parts(folder.resolve())})
    closed = {parent for path in visible for parent in path.parents if _is_closed(parent)}
    covers = dict(_PRIVATE)
    for folder in sorted(closed):
        if not any(map(folder.is_relative_to, covers)):
            covers[str(folder)] = "755"
    hidden = [path for path in visible if any(map(path.is_relative_to, covers))]
    binds = {**shared, **{path: path for path in [Path("/sys/fs/cgroup"), *hidden]}}

    # A descriptor still leads to a folder that has been covered.
    lines = [f"exec {10 + i}<{quote(str(source))}" for i, source in enumerate(binds)]
    lines += ["mount -n -t proc proc /proc", "mount -n -t sysfs sysfs /sys"]
    lines += [f"mount -n -t tmpfs -o mode={mode} tmpfs {quote(at)}" for at, mode in covers.items()]
    for i, (source, target) in enumerate(binds.items()):
        at = quote(str(target))
        is_file = source == target and source.is_file()
        lines += [
            f"install -D /dev/null {at}" if is_file else f"mkdir -p {at}",
            f"mount -n --no-canonicalize --rbind /proc/self/fd/{10 + i} {at}",
            f"exec {10 + i}<&-",
        ]
    layers = "lowerdir=/etc,upperdir=/run/etc/upper,workdir=/run/etc/work"
    lines += ["mkdir -p /run/etc/{upper,work}", f"mount -n -t overlay -o {layers} overlay /etc"]
    return "\n".join(lines)


def _is_closed(folder):
    return not folder.stat().st_mode & stat.S_IXOTH


def _open_parts(folder):
    """A closed folder would stay closed in a new place, so its content stands in for it."""
    return [path for path in folder.iterdir() if path.exists()] if _is_closed(folder) else [folder]
