"""A Kubernetes cluster inside the test run's namespaces. Each host is a container of its Docker engine.

Hosts and Services have addresses that count as public, as they do in some clouds, since sandboxes are kept
from private ones in any case.
"""

import contextlib
import importlib.metadata
import json
import re
import subprocess

from tests.deploy.prepare import COREDNS, KUBERNETES_ROOT, PROGRAMS
from tests.framework.docker import run
from tests.framework.internet import NAME_SERVER, ip
from tests.framework.waiting import until

BIN = PROGRAMS / "bin"
NETWORK, CONTROL_PLANE = "203.0.113.128/25", "203.0.113.129"
HOSTS = {"host-1": "203.0.113.131", "host-2": "203.0.113.132"}
SERVICES, CLUSTER_DNS = "192.0.2.128/25", "192.0.2.138"
PODS, HOSTS_PODS = "10.244.0.0/16", {"host-1": "10.244.1.0/24", "host-2": "10.244.2.0/24"}
PAUSE_IMAGE = "docker.io/library/pause:latest"

# A host gets devices of its own, without KVM. The kubelet insists on some sysctls of the whole machine's, so
# it is shown stand-ins, and the rest are read-only.
_BOOT = f"""
for point in $(findmnt -nl -t cgroup,cgroup2 -o TARGET); do mount -o remount,bind,rw $point; done
for part in /proc/sys/*; do [ $part = /proc/sys/net ] || mount --bind -o ro $part $part; done
for name in vm/overcommit_memory vm/panic_on_oom kernel/panic kernel/panic_on_oops \
        kernel/keys/root_maxkeys kernel/keys/root_maxbytes; do
    file=$(mktemp); cat /proc/sys/$name >$file; mount --bind $file /proc/sys/$name
done
if [ -e /sys/fs/cgroup/cgroup.procs ]; then
    mkdir /sys/fs/cgroup/init
    for pid in 1 $$; do echo $pid >/sys/fs/cgroup/init/cgroup.procs; done
    sed 's/[^ ]*/+&/g' /sys/fs/cgroup/cgroup.controllers >/sys/fs/cgroup/cgroup.subtree_control
fi
mknod -m 666 /dev/fuse c 10 229; mknod /dev/loop-control c 10 237; mkfifo /dev/kmsg
for n in $(seq 0 1023); do mknod /dev/loop$n b 7 $n; done
mount --make-rshared /
echo 1 >/proc/sys/net/ipv4/ip_forward
iptables -t nat -A POSTROUTING -s {PODS} ! -d {PODS} -j MASQUERADE
cd /etc/kubernetes
containerd --config containerd.toml >containerd.log 2>&1 &
ctr --namespace k8s.io images import /images.tar
sleep infinity >/dev/kmsg &
/programs/kube-proxy --config kube-proxy.json >kube-proxy.log 2>&1 &
exec /programs/kubelet --config kubelet.json --kubeconfig kubeconfig >kubelet.log 2>&1
"""
_CONTAINERD = f"""
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{PAUSE_IMAGE}"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {{ bin_dir = "/usr/lib/cni", conf_dir = "/etc/kubernetes/cni" }}
"""
_COREFILE = """
.:53 {
    errors
    kubernetes cluster.local in-addr.arpa ip6.arpa {
        fallthrough in-addr.arpa ip6.arpa
    }
    forward . /etc/resolv.conf
    cache 30
}
"""


class ControlPlane:
    """Its programs run beside the test, and keep their files in `folder`."""

    def __init__(self, folder, stack, address="127.0.0.1"):
        self.folder, self._stack = folder, stack
        run("openssl", "genrsa", "-out", folder / "key", "2048")
        (folder / "tokens").write_text("secret,test,1,system:masters\n")
        self.kubeconfig = folder / "kubeconfig"
        server = {"server": f"https://{address}:6443", "insecure-skip-tls-verify": True}
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": "secret"}}],
            "contexts": [
                {"name": "test", "context": {"cluster": "test", "user": "test", "namespace": "aenv"}}
            ],
            "current-context": "test",
        }
        self.kubeconfig.write_text(json.dumps(config))
        self._client = [BIN / "kubectl", f"--kubeconfig={self.kubeconfig}", f"--cache-dir={folder}/cache"]
        etcd = "http://127.0.0.1:2379"
        self._start(
            "etcd",
            f"--data-dir={folder}/etcd",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            "--unsafe-no-fsync",
        )
        api_server = self._start(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            f"--cert-dir={folder}",
            f"--token-auth-file={folder}/tokens",
            f"--service-account-key-file={folder}/key",
            f"--service-account-signing-key-file={folder}/key",
            "--service-account-issuer=test",
            f"--bind-address={address}",
            f"--advertise-address={address}",
            # An endpoint may not be on loopback.
            f"--endpoint-reconciler-type={'none' if address == '127.0.0.1' else 'lease'}",
            f"--service-cluster-ip-range={SERVICES}",
            "--kubelet-preferred-address-types=InternalIP",
            "--allow-privileged",
        )

        def ready():
            assert api_server.poll() is None, (folder / "kube-apiserver.log").read_text()[-2000:]
            return not subprocess.run([*self._client, "get", "--raw=/readyz"], capture_output=True).returncode

        until(ready, "the API server is ready", 300)

    def start_controllers(self):
        common = [f"--kubeconfig={self.kubeconfig}", "--leader-elect=false", "--secure-port=0"]
        self._start("kube-controller-manager", *common, f"--root-ca-file={self.folder}/apiserver.crt")
        self._start("kube-scheduler", *common)

    def kubectl(self, *arguments, **options):
        return run(*self._client, *arguments, **options)

    def get(self, *arguments):
        """The objects, by name."""
        items = json.loads(self.kubectl("get", "--output=json", *arguments))["items"]
        return {item["metadata"]["name"]: item for item in items}

    def create(self, kind, name, namespace=None, labels=None, **fields):
        metadata = {"name": name, "namespace": namespace, "labels": labels}
        manifest = {"apiVersion": "v1", "kind": kind, "metadata": metadata, **fields}
        self.kubectl("create", "--filename=-", input=json.dumps(manifest))

    def _start(self, name, *options):
        log = self._stack.enter_context((self.folder / f"{name}.log").open("w"))
        server = self._stack.enter_context(subprocess.Popen([BIN / name, *options], stdout=log, stderr=log))
        self._stack.callback(server.kill)
        return server


@contextlib.contextmanager
def cluster(docker, folder, new_cache):
    """Two hosts that have the engine's image `aenv`, and a route from the test to the Services."""
    with subprocess.Popen(["tar", "-c", "-C", KUBERNETES_ROOT, "."], stdout=subprocess.PIPE) as tar:
        docker("import", "-", "kubernetes", stdin=tar.stdout)
    docker("build", "--tag=pause", "-", input='FROM aenv\nENTRYPOINT ["tini", "--", "sleep", "infinity"]\n')
    release = f"aenv:{importlib.metadata.version('aenv')}"
    docker("tag", "aenv", release)
    docker("save", f"--output={folder}/images.tar", release, "pause")
    docker("network", "create", f"--subnet={NETWORK}", f"--gateway={CONTROL_PLANE}", "kubernetes")
    with contextlib.ExitStack() as stack:
        control = ControlPlane(folder, stack, CONTROL_PLANE)
        control.start_controllers()
        for name in HOSTS:
            _start_host(docker, control, name, new_cache())
            stack.callback(docker, "rm", "--force", "--volumes", name)
        ip(f"route add {SERVICES} via {HOSTS['host-1']}")

        def joined():
            for name in HOSTS:
                assert docker("inspect", "--format={{.State.Running}}", name) == "true\n", (
                    f"{docker('logs', name)}\n{(folder / name / 'kubelet.log').read_text()[-4000:]}"
                )
            return control.get("nodes").keys() == HOSTS.keys()

        until(joined, "the hosts join", 600)
        _start_cluster_dns(control)
        yield control


def _start_host(docker, control, name, cache):
    folder = control.folder / name
    (folder / "cni").mkdir(parents=True)
    (folder / "kubeconfig").write_text(control.kubeconfig.read_text())
    (folder / "containerd.toml").write_text(_CONTAINERD)
    (folder / "Corefile").write_text(_COREFILE)
    (folder / "resolv.conf").write_text(f"nameserver {NAME_SERVER}\n")
    addresses = {"type": "host-local", "subnet": HOSTS_PODS[name], "routes": [{"dst": "0.0.0.0/0"}]}
    files = {
        # Smaller packets than a sandbox's, as on an overlay network.
        "cni/pods.conf": {
            "cniVersion": "0.4.0",
            "name": "pods",
            "type": "ptp",
            "mtu": 1400,
            "ipam": addresses,
        },
        "kubelet.json": {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
            "clusterDNS": [CLUSTER_DNS],
            "clusterDomain": "cluster.local",
            "resolvConf": "/etc/kubernetes/resolv.conf",
            "failCgroupV1": False,
            "failSwapOn": False,
            "oomScoreAdj": 0,
            # The disk is the machine's, however full that is.
            "evictionHard": {"nodefs.available": "0%"},
            "imageGCHighThresholdPercent": 100,
        },
        "kube-proxy.json": {
            "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
            "kind": "KubeProxyConfiguration",
            "clientConnection": {"kubeconfig": "/etc/kubernetes/kubeconfig"},
            "clusterCIDR": PODS,
            "oomScoreAdj": 0,
            # The size of the table is the whole machine's.
            "conntrack": {"maxPerCore": 0},
        },
    }
    for file, content in files.items():
        (folder / file).write_text(json.dumps(content))

    # All that the test has, which `--privileged` may exceed, but for those that reach the whole machine.
    held = re.search(r"Capability bounding set: (.*)", run("setpriv", "--dump"))[1].split(",")
    unwanted = {"sys_boot", "sys_module", "sys_rawio", "bpf", "perfmon", "checkpoint_restore"}
    options = [f"--cap-add={capability}" for capability in held if capability not in unwanted]
    options += [f"--security-opt={kind}=unconfined" for kind in ("apparmor", "seccomp", "systempaths")]
    options += ["--device-cgroup-rule=a *:* rwm", "--cgroupns=private", "--memory=6g", "--init"]
    options += [f"--name={name}", f"--hostname={name}", "--network=kubernetes", f"--ip={HOSTS[name]}"]
    options += [
        "--tmpfs=/run:exec",
        "-v/var/lib",
        f"-v{cache}:/var/cache/aenv",
        f"-v{folder}:/etc/kubernetes",
    ]
    options += [f"-v{control.folder}/images.tar:/images.tar:ro", f"-v{BIN}:/programs:ro"]
    options += [f"-v{COREDNS}/bin/coredns:/coredns:ro"]
    routes = [f"ip route add {HOSTS_PODS[other]} via {HOSTS[other]}" for other in HOSTS if other != name]
    docker("run", "--detach", *options, "kubernetes", "sh", "-ec", "\n".join([*routes, _BOOT]))


def _start_cluster_dns(control):
    files = {"coredns": "/coredns", "corefile": "/etc/kubernetes/Corefile"}
    container = {
        "name": "coredns",
        "image": PAUSE_IMAGE,
        "imagePullPolicy": "Never",
        "command": ["/coredns", "-conf", "/corefile"],
        "volumeMounts": [{"name": name, "mountPath": f"/{name}"} for name in files],
    }
    volumes = [{"name": name, "hostPath": {"path": path}} for name, path in files.items()]
    until(
        lambda: "default" in control.get("--namespace=kube-system", "serviceaccounts"),
        "pods may be made",
        120,
    )
    pod = {"containers": [container], "volumes": volumes, "dnsPolicy": "Default"}
    control.create("Pod", "coredns", "kube-system", {"app": "coredns"}, spec=pod)
    ports = [{"name": protocol.lower(), "protocol": protocol, "port": 53} for protocol in ("UDP", "TCP")]
    service = {"selector": {"app": "coredns"}, "clusterIP": CLUSTER_DNS, "ports": ports}
    control.create("Service", "kube-dns", "kube-system", spec=service)
