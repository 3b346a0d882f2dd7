"""A cluster on one machine: hosts made of namespaces, joined by a bridge, each with a real sshd.

    with Cluster(2) as cluster:
        cluster.login.run("ssh node1 hostname")

It needs root. It changes nothing outside its namespaces, and all its files are in memory.
"""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

from command import Command, eventually
from namespaces import ROOT_PATH, Namespaces, NoRights, join, own_files

__all__ = ["Cluster", "Host", "NoRights", "eventually"]

ROOT = Path(__file__).resolve().parents[2]
USER = "user"
UID = 7700
HOME = "/home/user"
PASSWORD = "open-sesame"
# `openssl passwd -6 -salt cluster open-sesame`
_PASSWORD_HASH = "$6$cluster$TMqcM/kW2mGX/LKB/e0Yl7mrV5U3YbEd66nm41rVt4Zeod4g6h97RrMdK98OeIud/jt/aUyqI9IOhkY4JEYYn/"  # noqa: E501
PRIVATE = "/mnt/scratch"
SHARED = "/mnt/shared"

# Where the switch keeps what the hosts have in common.
_STORE = Path("/dev/shm")
# Frames for this address end at the bridge, with no error for the sender.
_BRIDGE_MAC = "02:77:00:00:00:01"
_SSHD_CONFIG = """\
HostKey /etc/ssh/cluster_key
PidFile /run/sshd.pid
PasswordAuthentication yes
KbdInteractiveAuthentication no
PermitRootLogin no
UsePAM no
UseDNS no
PrintMotd no
PrintLastLog no
MaxStartups 1000
# The default takes a tenth of a second of a core that all hosts share.
KexAlgorithms curve25519-sha256
Subsystem sftp internal-sftp
"""


class Host:
    def __init__(self, name, number, ipv6):
        self.name = self._port = name
        self.address = f"fd77::{number}" if ipv6 else f"10.77.0.{number}"
        self._number = number
        self._mac = f"02:77:00:00:00:{number:02x}"
        self._namespaces = None
        self._switch = None
        self._sshd = None

    def __repr__(self):
        return self.name

    def path(self, path):
        """The host's file `path`, for this process. Absolute symbolic links lead out of the host.

        /usr, the checkout and whatever else the host does not have for itself are the machine's.
        """
        return self._namespaces.root / Path(SHARED, path).relative_to("/")

    def write(self, path, text, mode=0o644, root=False):
        """Makes a file, and any missing folders, that belong to the user."""
        file = self.path(path)
        owner = 0 if root else UID
        for folder in reversed(file.parents):
            if not folder.exists():
                folder.mkdir()
                folder.chmod(0o755)
                os.chown(folder, owner, owner)
        # It may be a link.
        file.unlink(missing_ok=True)
        file.write_text(text)
        file.chmod(mode)
        os.chown(file, owner, owner)

    def run(self, line, code=0, env=None, input=None, root=False):
        """Runs a shell line in SHARED, and checks the exit code unless that is None."""
        return self.start(line, env, input, root).finish(code)

    def start(self, line, env=None, input=None, root=False):
        """Starts a shell line. If that ends in `exec`, signals reach the command itself."""
        process = self._namespaces.popen(
            _shell(line, env, root),
            stdin=subprocess.DEVNULL if input is None else subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        # Or the user could not open /dev/stderr.
        for pipe in filter(None, [process.stdin, process.stdout, process.stderr]):
            os.fchown(pipe.fileno(), UID, UID)
        return Command(process, f"{self.name}: {line}", input)

    def argv(self, line, env=None, root=False):
        """A command that runs a shell line on this host, for those who bring a terminal."""
        return [*self._namespaces.enter(), *_shell(line, env, root)]

    def popen(self, argv, **options):
        """Runs `argv` as root."""
        return self._namespaces.popen(argv, env={"PATH": ROOT_PATH}, **options)

    def join_network(self):
        """Moves the calling thread into this host's network, for good."""
        with open(f"/proc/{self._namespaces.pid}/ns/net") as namespace:
            join(namespace)

    def processes(self):
        """The user's live processes, as (pid as this process sees it, command line)."""
        found = []
        for folder in Path("/proc").glob("[0-9]*"):
            # A zombie has no namespaces, and so fails like a process that has just gone.
            with contextlib.suppress(OSError):
                if os.readlink(folder / "ns/uts") != self._namespaces.identity:
                    continue
                if f"\nUid:\t{UID}\t".encode() in (folder / "status").read_bytes():
                    words = (folder / "cmdline").read_bytes().replace(b"\0", b" ")
                    found.append((int(folder.name), words.decode(errors="replace").strip()))
        return sorted(found)

    def start_sshd(self, *settings):
        """Starts sshd anew. The lines `settings` override the usual ones. Open sessions stay."""
        self.stop_sshd()
        config = "".join(f"{line}\n" for line in settings) + _SSHD_CONFIG
        self.write("/etc/ssh/sshd_config", config, root=True)
        self._sshd = self.start("exec /usr/sbin/sshd -D -E /var/log/sshd.log", root=True)
        # It writes this file once it listens.
        eventually(lambda: self.path("/run/sshd.pid").exists() or not self._sshd.running())
        assert self._sshd.running(), self._sshd.stderr + self.path("/var/log/sshd.log").read_text()

    def stop_sshd(self):
        if self._sshd:
            self._sshd.process.kill()
            self._sshd.finish(None)
        self.path("/run/sshd.pid").unlink(missing_ok=True)

    def silence(self):
        """Drops all packets to and from this host. Its link stays up, and nobody gets an error."""
        _batch(self._switch, "ip", [f"link set {self._port} nomaster"])

    def unsilence(self):
        _batch(self._switch, "ip", [f"link set {self._port} master bridge0"])

    def crash(self):
        """Kills all its processes at once, for good. Its files can still be read.

        Connections to it are closed or refused. For a loss of power, `silence` it first.
        """
        self._namespaces.kill()

    def bytes_sent(self):
        return int(self.path("/sys/class/net/eth0/statistics/tx_bytes").read_text())


class Cluster:
    """The hosts node0 to node{count - 1}, and login."""

    USER = USER
    HOME = HOME
    PASSWORD = PASSWORD
    # A folder that each host has for itself, and one that is the same on all.
    PRIVATE = PRIVATE
    SHARED = SHARED

    def __init__(self, count, ipv6=False, shared_home=False):
        self._ipv6 = ipv6
        self._shared_home = shared_home
        self._cleanup = contextlib.ExitStack()
        self.login = Host("login", 2, ipv6)
        self.hosts = [Host(f"node{i}", 10 + i, ipv6) for i in range(count)]
        self.everyone = [self.login, *self.hosts]

    def __getitem__(self, name):
        return {host.name: host for host in self.everyone}[name]

    def __enter__(self):
        if os.geteuid() != 0:
            raise NoRights("a cluster of namespaces needs root")
        try:
            self._make_namespaces()
            self._connect()
            for host in self.everyone:
                self._write_system_files(host)
                self._write_home(host)
                host.start_sshd()
        except BaseException:
            self._cleanup.close()
            raise
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    @contextlib.contextmanager
    def container(self, name, address, script):
        """A further host, with no sshd, on a network that the others have no route to.

        It has a root folder of its own, in which `script` runs before that becomes its root.
        """
        lines = f"""
            {_own_files({_STORE / "shared": SHARED})}
            echo {name} >/proc/sys/kernel/hostname
            echo 'hosts: files' >/etc/nsswitch.conf
            echo '{USER}:x:{UID}:{UID}::/:/bin/sh' >>/etc/passwd
            mkdir /run/root; mount -n -t tmpfs -o mode=755 tmpfs /run/root; cd /run/root
            for part in /*; do
                if [ -L $part ]; then cp -P $part .
                elif [ -d $part ]; then
                    mkdir .$part
                    [[ $part =~ ^/(run|mnt|workspace)$ ]] || mount -n --rbind $part .$part
                fi
            done
            {script}
            mkdir {SHARED[1:]} old; pivot_root . old; umount -n --lazy /old; cd /
        """
        host = Host(name, 0, ipv6=False)
        host.address, host._port, host._switch = address, f"p{address[6:]}", self._switch
        host._namespaces = Namespaces(lines, parent=self._switch)
        with contextlib.closing(host._namespaces):
            host._namespaces.wait()
            # If both ends had one index, the kernel would take up to a second to see the carrier.
            peer = f"peer name eth0 index 21 netns {host._namespaces.pid}"
            self._link([f"link add {host._port} master bridge0 up type veth {peer}"])
            lines = ["link set lo up", f"address add {address}/16 dev eth0", "link set eth0 up"]
            _batch(host._namespaces, "ip", lines)
            yield host

    def block(self, a, b):
        """Drops the packets between two hosts, given as objects or by name."""
        for host, peer in self._both_ways(a, b):
            _batch(host._namespaces, "ip", [_neighbour(peer.address, _BRIDGE_MAC)])

    def unblock(self, a, b):
        for host, peer in self._both_ways(a, b):
            _batch(host._namespaces, "ip", [_neighbour(peer.address, peer._mac)])

    def shape(self, rate):
        """Limits each link, in each direction, to a rate as tc writes it, such as "1gbit"."""
        # The burst holds a few of TCP's 64 KiB segments, to make up for late timers.
        self._set_queues(f"tbf rate {rate} burst 256kb latency 50ms")

    def unshape(self):
        self._set_queues("noqueue")

    def switch_by(self, argv):
        """Puts a program in the bridge's place, as bench/peers/programs/slow_switch.c is."""
        taps = [f"tap{host._number}={host._number}" for host in self.everyone]
        process = self._switch.popen([*argv, *taps], stdout=subprocess.PIPE)
        assert process.stdout.readline() == b"up\n"
        lines = []
        for host in self.everyone:
            bridge = f"bridge{host._number}"
            lines += [
                f"link add {bridge} up type bridge",
                f"link set {host.name} master {bridge}",
                f"link set tap{host._number} master {bridge} up",
            ]
        _batch(self._switch, "ip", lines)

    def _set_queues(self, queue):
        ports = [f"qdisc replace dev {host.name} root {queue}" for host in self.everyone]
        _batch(self._switch, "tc", ports)
        for host in self.everyone:
            _batch(host._namespaces, "tc", [f"qdisc replace dev eth0 root {queue}"])

    def _both_ways(self, a, b):
        a, b = (self[host] if isinstance(host, str) else host for host in (a, b))
        return [(a, b), (b, a)]

    def _make_namespaces(self):
        self._switch = Namespaces(f"""
            mount -n -t tmpfs tmpfs {_STORE}
            cd {_STORE}
            install -d -o {UID} -g {UID} shared home
            for key in host_key user_key; do ssh-keygen -q -t ed25519 -N '' -C '' -f $key; done
        """)
        self._cleanup.callback(self._switch.close)
        self._switch.wait()

        shared = {_STORE / "shared": SHARED}
        if self._shared_home:
            shared[_STORE / "home"] = HOME
        files = _own_files(shared)
        for host in self.everyone:
            script = f"""
                {files}
                echo {host.name} >/proc/sys/kernel/hostname
                mkdir /run/sshd
                install -d -o {UID} -g {UID} {HOME} {PRIVATE}
            """
            host._namespaces = Namespaces(script, parent=self._switch)
            host._switch = self._switch
            self._cleanup.callback(host._namespaces.close)
        for host in self.everyone:
            host._namespaces.wait()

    def _connect(self):
        lines = [f"link add bridge0 address {_BRIDGE_MAC} up type bridge"]
        for host in self.everyone:
            # The indices put the decoy first. If both ends had the same, the kernel would take up
            # to a second to notice the carrier.
            lines.append(
                f"link add {host.name} index {100 + host._number} master bridge0 up type veth "
                f"peer name eth0 index 21 address {host._mac} netns {host._namespaces.pid}"
            )
        self._link(lines)
        for host in self.everyone:
            lines = [
                "link set lo up",
                "link add docker0 index 20 up type bridge",
                "address add 172.17.0.1/16 dev docker0",
            ]
            if self._ipv6:
                lines.append("link set eth0 addrgenmode none")
                lines.append(f"address add {host.address}/64 dev eth0 nodad")
            else:
                lines.append(f"address add {host.address}/24 dev eth0")
            lines.append("link set eth0 up")
            # With ARP, a silent host would soon give "No route to host".
            lines += [_neighbour(peer.address, peer._mac) for peer in self.everyone if peer != host]
            _batch(host._namespaces, "ip", lines)

    def _link(self, lines):
        # From outside the switch's PID namespace, where the pids in `lines` have a meaning.
        subprocess.run(
            ["nsenter", f"--target={self._switch.pid}", "--net", "ip", "-batch", "-"],
            input="\n".join(lines) + "\n",
            env={"PATH": ROOT_PATH},
            text=True,
            check=True,
        )

    def _key(self, name):
        return (self._switch.root / _STORE.relative_to("/") / name).read_text()

    def _write_system_files(self, host):
        def without_user(file):
            lines = Path(file).read_text().splitlines()
            return [line for line in lines if not line.startswith(f"{USER}:")]

        # As Debian does, which makes a host's own name useless to the others.
        names = [f"{'127.0.1.1' if h is host else h.address} {h.name}" for h in self.everyone]
        files = {
            "hostname": [host.name],
            "hosts": ["127.0.0.1 localhost", "::1 localhost", *names],
            "resolv.conf": [],
            "nsswitch.conf": [f"{kind}: files" for kind in ["passwd", "group", "shadow", "hosts"]],
            "passwd": [*without_user("/etc/passwd"), f"{USER}:x:{UID}:{UID}::{HOME}:/bin/bash"],
            "group": [*without_user("/etc/group"), f"{USER}:x:{UID}:"],
            "shadow": ["root:*:::::::", f"{USER}:{_PASSWORD_HASH}:::::::"],
            "ssh/ssh_config": [],
        }
        for name, lines in files.items():
            host.write(f"/etc/{name}", "".join(f"{line}\n" for line in lines), root=True)
        host.write("/etc/ssh/cluster_key", self._key("host_key"), 0o600, root=True)

    def _write_home(self, host):
        names = ["localhost", *(name for h in self.everyone for name in (h.name, h.address))]
        host_key = self._key("host_key.pub")
        files = {
            "id_ed25519": self._key("user_key"),
            "id_ed25519.pub": self._key("user_key.pub"),
            "authorized_keys": self._key("user_key.pub"),
            "known_hosts": "".join(f"{name} {host_key}" for name in names),
        }
        for name, text in files.items():
            host.write(f"{HOME}/.ssh/{name}", text, 0o600)


def _own_files(shared):
    python = (ROOT / "target/venv/bin/python").resolve()
    needed = [ROOT, ROOT / "target", python.parent.parent, Path(sys.base_prefix)]
    return own_files(filter(Path.exists, needed), shared)


def _shell(line, env, root):
    path = f"{ROOT}/target/venv/bin:{ROOT_PATH if root else f'/usr/bin:/bin:{HOME}/bin'}"
    variables = {
        "PATH": path,
        "HOME": "/tmp" if root else HOME,
        "USER": "root" if root else USER,
        "CUDA_VISIBLE_DEVICES": "",
        **(env or {}),
    }
    return [
        *([] if root else ["setpriv", f"--reuid={UID}", f"--regid={UID}", "--clear-groups"]),
        *["env", "--ignore-environment", "--default-signal", f"--chdir={SHARED}"],
        *(f"{name}={value}" for name, value in variables.items()),
        *["/bin/bash", "-o", "pipefail", "-c", line],
    ]


def _neighbour(address, mac):
    return f"neighbour replace {address} lladdr {mac} dev eth0 nud permanent"


def _batch(namespaces, program, lines):
    """Gives `lines` to ip or tc."""
    process = namespaces.popen(
        [program, "-batch", "-"],
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env={"PATH": ROOT_PATH},
        text=True,
    )
    error = process.communicate("\n".join(lines) + "\n")[1]
    assert process.returncode == 0, f"{program} {lines}: {error}"
