"""A stand-in for the kubelets of three nodes, and for the cluster's DNS.

A real kubelet would change the machine's kernel settings. This one runs each pod's one container
as a host of its own, and reports to the API server in the words of the kubelet and of containerd.
docs/development.md lists what it assumes.
"""

import base64
import contextlib
import http.client
import itertools
import json
import os
import re
import signal
import ssl
import subprocess
import tempfile
import threading
import time
import traceback
from datetime import UTC, datetime
from pathlib import Path
from shlex import quote

from cluster import ROOT, UID
from kubelet_server import KubeletServer

NODES = ["node-a", "node-b", "node-c"]
_CAPACITY = {"cpu": "64", "memory": "64Gi", "pods": "110"}
# An image is the machine's files, with a PATH. Any other cannot be pulled.
IMAGES = {
    "trainer": f"{ROOT}/target/venv/bin:/usr/bin:/bin",
    "without-podrun": "/usr/bin:/bin",
    "without-python": "/podrun-only",
}
_UNITS = {"": 1, "k": 10**3, "M": 10**6, "G": 10**9, "Ki": 1 << 10, "Mi": 1 << 20, "Gi": 1 << 30}


def _now():
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _expand(text, variables):
    """Kubernetes replaces $(NAME) if it knows the name, and $$ by $."""
    return re.sub(
        r"\$\$|\$\(([^)]*)\)", lambda it: variables.get(it[1], it[0]) if it[1] else "$", text
    )


class Kubelet:
    def __init__(self, cluster, token, certificate):
        self.cluster, self._token, self._certificate = cluster, token, certificate
        self.pods = {}
        self.is_closed = threading.Event()
        self.failures = []
        self._numbers, self._slices, self._lock = itertools.count(1), {}, threading.Lock()
        self._threads, self._server = [], None

    def __enter__(self):
        self.in_thread(self._start).join()
        assert not self.failures, self.failures[0]
        return self

    def __exit__(self, *_):
        self.is_closed.set()
        if self._server:
            self._server.shutdown()
            self._server.server_close()
        for pod in [*self.pods.values()]:
            pod.thread.join()
        assert not self.failures, self.failures[0]

    def in_thread(self, function, *arguments):
        def run():
            try:
                function(*arguments)
            except Exception:
                if not self.is_closed.is_set():
                    self.failures.append(traceback.format_exc())

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        return thread

    def call(self, method, path, body=None):
        """Waits out an outage of the API server. Returns None for what is not found."""
        kind = "strategic-merge-patch+json" if method == "PATCH" else "json"
        while not self.is_closed.is_set():
            with contextlib.suppress(OSError), contextlib.closing(self._connect()) as connection:
                headers = self._headers() | {"Content-Type": f"application/{kind}"}
                connection.request(method, path, body and json.dumps(body), headers)
                response = connection.getresponse()
                if response.status < 500 and response.status != 429:
                    answer = json.load(response)
                    assert response.status in (200, 201, 404, 409), answer
                    return answer if response.status < 300 else None
            time.sleep(0.2)
        return None

    def new_address(self):
        number = next(self._numbers)
        return f"10.78.{number // 250}.{number % 250 + 1}"

    def write_names(self):
        """A headless Service's endpoints that count as ready are `HOSTNAME.SERVICE`."""
        with self._lock:
            lines = [
                f"{endpoint['addresses'][0]} {endpoint['hostname']}.{service}\n"
                for service, endpoints in self._slices.values()
                for endpoint in endpoints
                if endpoint["conditions"]["ready"] and "hostname" in endpoint
            ]
            for pod in [*self.pods.values()]:
                pod.write_names("".join(lines))

    def _connect(self):
        context = ssl._create_unverified_context()
        return http.client.HTTPSConnection(self.cluster.hosts[0].address, 6443, context=context)

    def _headers(self):
        return {"Authorization": f"Bearer {self._token}"}

    def _start(self):
        # The threads that this one starts stay in that network too.
        node = self.cluster.hosts[0]
        node.join_network()
        self._server = KubeletServer(self._certificate, self.pods)
        self.in_thread(self._server.serve_forever, 0.05)
        status = {
            "capacity": _CAPACITY,
            "addresses": [{"type": "InternalIP", "address": node.address}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": self._server.server_address[1]}},
            "conditions": [{"type": "Ready", "status": "True"}],
        }
        for name in NODES:
            metadata = {"name": name, "labels": {"kubernetes.io/hostname": name}}
            self.call("POST", "/api/v1/nodes", {"metadata": metadata, "status": status})
        self.in_thread(self._watch, "/api/v1/pods", self._on_pod)
        self.in_thread(self._watch, "/apis/discovery.k8s.io/v1/endpointslices", self._on_slice)

    def _watch(self, path, on_change):
        while not self.is_closed.wait(0.2):
            with (
                contextlib.suppress(OSError, http.client.HTTPException),
                contextlib.closing(self._connect()) as connection,
            ):
                connection.request("GET", f"{path}?watch=1", headers=self._headers())
                for event in map(json.loads, response := connection.getresponse()):
                    if response.status == 200 and event["type"] != "ERROR":
                        on_change(event["object"], event["type"] == "DELETED")

    def _on_slice(self, found, is_gone):
        service = found["metadata"]["labels"]["kubernetes.io/service-name"]
        with self._lock:
            endpoints = [] if is_gone else found["endpoints"] or []
            self._slices[found["metadata"]["name"]] = service, endpoints
        self.write_names()

    def _on_pod(self, found, is_gone):
        metadata = found["metadata"]
        is_over = found["status"]["phase"] in ("Succeeded", "Failed")
        if metadata["name"] not in self.pods and found["spec"].get("nodeName"):
            if is_gone or is_over:
                return
            pod = self.pods[metadata["name"]] = Pod(self, found)
            pod.thread = self.in_thread(pod.run)
        if (pod := self.pods.get(metadata["name"])) and (
            is_gone or "deletionTimestamp" in metadata
        ):
            # A kubelet gives even a pod that is deleted by force two seconds.
            pod.delete(max(metadata.get("deletionGracePeriodSeconds", 0), 2))


class Pod:
    def __init__(self, kubelet, found):
        self._kubelet, self._metadata, self._spec = kubelet, found["metadata"], found["spec"]
        (self._container,) = self._spec["containers"]
        self._path = f"/api/v1/namespaces/{self._metadata['namespace']}"
        self._address, self._name = kubelet.new_address(), self._metadata["name"]
        self._is_deleted, self._kill_time = threading.Event(), float("inf")
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self.host = self.thread = None
        self.is_frozen = False
        """While this is set, nothing is reported or done, as if the node had lost its power."""

    def delete(self, grace):
        self._kill_time = min(self._kill_time, time.monotonic() + grace)
        self._is_deleted.set()

    def run(self):
        try:
            if ending := self._run_container():
                phase = "Failed" if ending["exitCode"] else "Succeeded"
                self._report(phase, {"terminated": ending | {"finishedAt": _now()}})
            while not (self._is_deleted.wait(0.05) or self._kubelet.is_closed.is_set()):
                pass
            if not ending:
                self._kubelet.call(
                    "PATCH",
                    f"{self._path}/pods/{self._name}/status",
                    {"status": {"phase": "Failed"}},
                )
            self._kubelet.call("DELETE", f"{self._path}/pods/{self._name}?gracePeriodSeconds=0")
        finally:
            del self._kubelet.pods[self._name]
            self._output.close()

    def log(self):
        return os.pread(self._output.fileno(), 1 << 26, 0)

    def start(self, command, **streams):
        """Starts a process in the container."""
        variables = {"PATH": IMAGES[self._container["image"]], "HOME": "/workspace"}
        for one in self._container.get("env", []):
            variables[one["name"]] = self._value(one, variables)
        user = ["setpriv", f"--reuid={UID}", f"--regid={UID}", "--clear-groups"]
        folder = self._container.get("workingDir", "/workspace")
        clean = ["env", "--ignore-environment", "--default-signal", f"--chdir={folder}"]
        settings = [f"{name}={value}" for name, value in variables.items()]
        words = [_expand(word, variables) for word in command]
        return self.host.popen([*user, *clean, *settings, *words], **streams)

    def write_names(self, lines):
        with contextlib.suppress(OSError, AttributeError, TypeError):
            own = f"127.0.0.1 localhost\n{self._address} {self.host.name}\n"
            self.host.path("/etc/hosts.new").write_text(own + lines)
            self.host.path("/etc/hosts.new").replace(self.host.path("/etc/hosts"))

    def _value(self, variable, earlier):
        if "valueFrom" not in variable:
            return _expand(variable.get("value", ""), earlier)
        if secret := variable["valueFrom"].get("secretKeyRef"):
            return self._secret(secret["name"])[secret["key"]]
        path = variable["valueFrom"]["fieldRef"]["fieldPath"]
        kind, key = re.fullmatch(r"metadata\.(\w+)(?:\['(.*)'\])?", path).groups()
        return self._metadata[kind][key] if key else self._metadata[kind]

    def _secret(self, name):
        found = self._kubelet.call("GET", f"{self._path}/secrets/{name}")
        return found and {key: base64.b64decode(it).decode() for key, it in found["data"].items()}

    def _report(self, phase, state):
        image, is_ready = self._container["image"], "running" in state
        container = {
            "name": self._container["name"],
            "image": image,
            "state": state,
            "ready": is_ready,
        }
        ready = {"type": "Ready", "status": str(is_ready)}
        status = {"phase": phase, "containerStatuses": [container], "conditions": [ready]}
        if is_ready:
            status |= {"podIP": self._address, "podIPs": [{"ip": self._address}]}
        self._kubelet.call("PATCH", f"{self._path}/pods/{self._name}/status", {"status": status})

    def _event(self, reason, message):
        pod = {key: self._metadata[key] for key in ("name", "namespace", "uid")} | {"kind": "Pod"}
        event = {"metadata": {"generateName": "event"}, "involvedObject": pod, "type": "Warning"}
        details = {"reason": reason, "message": message, "lastTimestamp": _now()}
        self._kubelet.call("POST", f"{self._path}/events", event | details)

    def _secrets(self):
        """Returns the files of each volume that is a Secret, or None if the pod goes first."""
        files = {}
        for volume in self._spec.get("volumes", []):
            name, pause = volume.get("secret", {}).get("secretName"), 0.5
            while name and not files.setdefault(volume["name"], {}):
                if found := self._secret(name):
                    files[volume["name"]] = found
                    break
                what = f'MountVolume.SetUp failed for volume "{volume["name"]}"'
                self._event("FailedMount", f'{what} : secret "{name}" not found')
                if self._is_deleted.wait(pause) or self._kubelet.is_closed.is_set():
                    return None
                pause = min(2 * pause, 4)
        return files

    def _mounts(self, secrets):
        """Returns shell lines for a new root in the working directory."""
        volumes = {one["name"]: one for one in self._spec.get("volumes", [])}
        lines = [f"install -d -o {UID} workspace; mount -n -t tmpfs -o size=64m tmpfs dev/shm"]
        lines.append(f"mkdir podrun-only; ln -s {ROOT}/target/venv/bin/podrun podrun-only/")
        for mount in self._container.get("volumeMounts", []):
            at, name = quote("." + mount["mountPath"]), mount["name"]
            # The machine's own /var must not be written to, and no pod here calls the API server.
            if "projected" in volumes[name]:
                continue
            is_claim = "persistentVolumeClaim" in volumes[name]
            source = "--bind /mnt/shared" if is_claim else "-t tmpfs -o mode=777 tmpfs"
            lines.append(f"mkdir -p {at}; mount -n {source} {at}")
            lines += [
                f"printf %s {quote(it)} >{at}/{key}" for key, it in secrets.get(name, {}).items()
            ]
        return "\n".join(lines)

    def _run_container(self):
        """Returns how it has ended, or None if it never starts."""
        self._report("Pending", {"waiting": {"reason": "ContainerCreating"}})
        image, command = self._container["image"], self._container["command"]
        if (secrets := self._secrets()) is None:
            return None
        if image not in IMAGES:
            why = f'failed to resolve reference "{image}": {image}: not found'
            self._event("Failed", f'Failed to pull image "{image}": {why}')
            back_off = {
                "reason": "ImagePullBackOff",
                "message": f'Back-off pulling image "{image}"',
            }
            self._report("Pending", {"waiting": {"reason": "ErrImagePull", "message": why}})
            return self._report("Pending", {"waiting": back_off})
        name, mounts = self._spec.get("hostname", self._name), self._mounts(secrets)
        with self._kubelet.cluster.container(name, self._address, mounts) as self.host:
            if not any(
                self.host.path(f"{at}/{command[0]}").is_symlink()
                or self.host.path(f"{at}/{command[0]}").exists()
                for at in IMAGES[image].split(":")
            ):
                why = f'exec: "{command[0]}": executable file not found in $PATH: unknown'
                return {"exitCode": 128, "reason": "StartError", "message": why}
            self._kubelet.write_names()
            streams = {"stdin": subprocess.DEVNULL, "stdout": self._output, "stderr": self._output}
            process = self.start([*command, *self._container.get("args", [])], **streams)
            self._report("Running", {"running": {"startedAt": _now()}})
            return self._attend(process)

    def _attend(self, process):
        limit = self._container.get("resources", {}).get("limits", {}).get("memory")
        number, unit = re.fullmatch(r"(\d+)(\D*)", limit or "1000Gi").groups()
        was_told = False
        for tick in itertools.count():
            if self._kubelet.is_closed.wait(0.02):
                break
            if self.is_frozen:
                continue
            if process.poll() is not None or time.monotonic() > self._kill_time:
                break
            if self._is_deleted.is_set() and not was_told:
                process.send_signal(signal.SIGTERM)
                was_told = True
            # With cgroups v2, the kernel kills all of a container's processes at once.
            if limit and tick % 25 == 24 and self._memory() > int(number) * _UNITS[unit]:
                return {"exitCode": 137, "reason": "OOMKilled"}
        code = 137 if process.returncode is None else process.returncode
        code = 128 - code if code < 0 else code
        message = self.log()[-2048:].decode(errors="replace") if code else ""
        return {"exitCode": code, "reason": "Error" if code else "Completed", "message": message}

    def _memory(self):
        pages = 0
        for pid, _ in self.host.processes():
            with contextlib.suppress(OSError):
                resident, shared = Path(f"/proc/{pid}/statm").read_text().split()[1:3]
                pages += int(resident) - int(shared)
        return pages * os.sysconf("SC_PAGE_SIZE")
