"""What a job's traffic looks like on the network, and which ports it takes."""

import re

import pytest
from support import cause, python, started

# A raw socket sees the packets of its own host.
SNIFF = """
    import socket

    tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
    print("up", flush=True)
    seen = False
    while b"the end" not in (packet := tap.recv(1 << 17)):
        seen |= b"our only weights" in packet
    print(seen)
"""
SEND = """
    import socket, podrun

    job = podrun.init()
    job.broadcast_object(b"our only weights")
    job.barrier()
    socket.socket(type=socket.SOCK_DGRAM).sendto(b"the end", ("node1", 9))
"""


@pytest.mark.parametrize(("options", "is_readable"), [("", False), ("--no-encryption", True)])
def test_traffic_is_encrypted_by_default(options, is_readable, cluster):
    sniffer = started(cluster["node1"].start(python(cluster, SNIFF, "sniff.py"), root=True), 1)
    cluster.login.run(f"podrun run -H node0,node1 {options} {python(cluster, SEND)}")
    assert sniffer.finish().stdout.split() == ["up", str(is_readable)]


LISTENERS = """
    import os, socket, subprocess, podrun

    job = podrun.init()
    job.barrier()
    if job.instance == 0:
        socket.create_server(("", int(os.environ["MASTER_PORT"]))).close()
    print(subprocess.check_output(["ss", "-Hltn"], text=True), f":{os.environ['MASTER_PORT']} ")
    job.barrier()
"""


@pytest.mark.parametrize("engine", ["ssh", "mpi"])
def test_all_ports_that_other_hosts_reach_are_in_the_range(engine, cluster):
    def ports(options):
        line = f"podrun run -H node0,node1 --engine {engine} {options} {python(cluster, LISTENERS)}"
        found = re.findall(r"(\S*):(\d+) ", cluster.login.run(line).stdout)
        return {int(port) for address, port in found if address != "127.0.0.1"} - {22}

    assert {21000, 21001} <= ports("--ports 21000-21009") <= {*range(21000, 21010)}
    assert max(ports("")) > 21009


def test_a_range_that_is_taken_is_named(cluster):
    line = "podrun run -H node0,node1 --ports 21000-21001"
    first = started(cluster.login.start(f"exec {line} sh -c 'echo up; sleep 99'"), 2)
    error = cause(cluster.login.run(f"{line} true", code=1))
    assert "all of the ports 21000-21001 are taken; give a wider range" in error
    first.signal(15)
    first.finish(143)


def test_a_mismatch_is_the_cause_whoever_exits_first(cluster):
    source = """
        import numpy, podrun

        job = podrun.init()
        job.all_reduce(numpy.zeros(3 if job.instance == 1 else 1 << 20))
    """
    done = cluster.login.run(f"podrun run -H node0,node1 {python(cluster, source)}", code=1)
    assert "because instances made different calls" in cause(done)
    assert "instance 1 in all_reduce(3 x f64, sum)" in cause(done)
