"""A real control plane of Kubernetes on a cluster's node0, and a stand-in for its kubelets.

    with Cluster(1) as cluster, Kubernetes(cluster) as kubernetes:
        kubernetes.user.run("podrun demo --image trainer")

On login, `kubectl` is a user who has examples/kubernetes/role.yaml in the namespace `team`. The
claim `checkpoints` is the cluster's shared folder. No pod can reach login, nor login a pod.
"""

import contextlib
import json
import secrets
import signal

from cluster import HOME, ROOT, eventually
from kubelet import Kubelet

PROGRAMS = ROOT / "target/kubernetes/bin"
NAMESPACE = "team"
_STATE = "/run/kubernetes"
# No node sends heartbeats, so nothing may watch over them.
_CONTROLLERS = (
    "job,garbagecollector,ttl-after-finished,podgc,endpointslice,resourcequota,serviceaccount"
)
_API_SERVER = [
    "--etcd-servers=http://127.0.0.1:2379",
    "--cert-dir=.",
    "--token-auth-file=tokens",
    "--authorization-mode=RBAC",
    "--service-cluster-ip-range=10.79.0.0/24",
    "--service-account-issuer=test",
    "--service-account-key-file=accounts.key",
    "--service-account-signing-key-file=accounts.key",
    "--disable-admission-plugins=TaintNodesByCondition",
    "--kubelet-preferred-address-types=InternalIP",
    # It then passes kubectl's WebSocket on as it is, and the stand-in needs no SPDY.
    "--feature-gates=TranslateStreamCloseWebsocketRequests=false",
]
_STORAGE = f"""
apiVersion: v1
kind: PersistentVolume
metadata: {{name: shared}}
spec:
  capacity: {{storage: 1Gi}}
  accessModes: [ReadWriteMany]
  claimRef: {{namespace: {NAMESPACE}, name: checkpoints}}
  hostPath: {{path: /shared}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {{name: checkpoints, annotations: {{pv.kubernetes.io/bind-completed: "yes"}}}}
spec:
  volumeName: shared
  accessModes: [ReadWriteMany]
  resources: {{requests: {{storage: 1Gi}}}}
"""


class Kubernetes:
    def __init__(self, cluster):
        self.user, self._node, self._cluster = cluster.login, cluster.hosts[0], cluster
        self._tokens = {name: secrets.token_hex(16) for name in ("admin", "user")}
        self._daemons = {}
        self._cleanup = contextlib.ExitStack()

    def __enter__(self):
        try:
            self._start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._cleanup.close()
        for name in [*self._daemons]:
            self._stop(name)

    def admin(self, arguments, code=0, input=None):
        """Runs kubectl with all rights, and returns its output."""
        line = f"{PROGRAMS}/kubectl --kubeconfig {_STATE}/config {arguments}"
        return self._node.run(line, code, input=input, root=True).stdout

    def objects(self, kinds="jobs,pods,services,secrets"):
        return json.loads(self.admin(f"get {kinds} --output json"))["items"]

    def pod(self, host):
        """The newest pod of the host with this index, or of "launcher"."""
        key = "podrun/role" if host == "launcher" else "batch.kubernetes.io/job-completion-index"
        pods = [one["metadata"] for one in self.objects("pods")]
        own = [one for one in pods if one["labels"].get(key) == str(host)]
        return max(own, key=lambda one: one["creationTimestamp"])["name"]

    def stop_api_server(self):
        self._stop("kube-apiserver")

    def start_api_server(self):
        address = f"--advertise-address={self._node.address}"
        self._daemon("kube-apiserver", *_API_SERVER, address)
        self._wait(lambda: self._node.run("ss -Hltn sport = :6443").stdout)
        self._wait(lambda: self.admin("get --raw /readyz", code=None) == "ok")

    def _start(self):
        node, tokens = self._node, self._tokens
        lines = f"{tokens['admin']},admin,1,system:masters\n{tokens['user']},user,2\n"
        node.write(f"{_STATE}/tokens", lines, root=True)
        node.write(f"{_STATE}/config", self._config("admin"), root=True)
        node.run(f"ssh-keygen -q -t ecdsa -m PEM -N '' -f {_STATE}/accounts.key", root=True)
        self.user.write(f"{HOME}/.kube/config", self._config("user"), 0o600)
        self.user.run(f"mkdir {HOME}/bin && ln -s {PROGRAMS}/kubectl {HOME}/bin/")
        self._daemon("etcd", "--unsafe-no-fsync", "--log-level=error")
        self.start_api_server()
        common = "--kubeconfig=config", "--leader-elect=false", "--secure-port=0"
        self._daemon("kube-controller-manager", *common, f"--controllers={_CONTROLLERS}")
        self._daemon("kube-scheduler", *common)
        self.admin(f"create namespace {NAMESPACE}")
        role = (ROOT / "examples/kubernetes/role.yaml").read_text()
        self.admin("create --validate=false --filename -", input=f"{role}---{_STORAGE}")
        self.admin("create rolebinding podrun --role podrun --user user")
        certificate = [node.path(f"{_STATE}/apiserver.{ending}") for ending in ("crt", "key")]
        self.kubelet = Kubelet(self._cluster, tokens["admin"], certificate)
        self._cleanup.enter_context(self.kubelet)
        self._wait(lambda: self.objects("serviceaccounts"))

    def _config(self, user):
        server = {"server": f"https://{self._node.address}:6443", "insecure-skip-tls-verify": True}
        context = {"cluster": "test", "user": user, "namespace": NAMESPACE}
        return json.dumps(
            {
                "clusters": [{"name": "test", "cluster": server}],
                "users": [{"name": user, "user": {"token": self._tokens[user]}}],
                "contexts": [{"name": "test", "context": context}],
                "current-context": "test",
            }
        )

    def _daemon(self, name, *options):
        line = f"cd {_STATE}; exec {PROGRAMS}/{name} {' '.join(options)} 2>>{name}.log"
        self._daemons[name] = self._node.start(line, root=True)

    def _stop(self, name):
        daemon = self._daemons.pop(name)
        daemon.signal(signal.SIGKILL)
        daemon.finish(None)

    def _wait(self, condition):
        def check():
            for name, daemon in self._daemons.items():
                assert daemon.running(), self._node.path(f"{_STATE}/{name}.log").read_text()[-2000:]
            return condition()

        eventually(check)
