"""Hosts as network namespaces on one switch, which has no link to the machine's own network."""

import ctypes
import os
import secrets
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

_CLONE_NEWNET = 0x40000000
_SUBNET = "10.77.0"
# Frames for it reach no host.
_NOBODY = "02:00:00:00:00:01"


class NoNamespacesError(Exception):
    """The privilege or a program is missing."""


def _run(*command):
    subprocess.run(command, check=True, capture_output=True, text=True)


@dataclass(frozen=True)
class Host:
    name: str
    ip: str
    namespace: str
    hosts_file: Path

    @property
    def prefix(self):
        """Runs a command on this host, with its name and the network's /etc/hosts, as the same process."""
        script = 'mount --bind "$0" /etc/hosts && hostname "$1" && shift && exec "$@"'
        enter = ["nsenter", f"--net=/run/netns/{self.namespace}", "unshare", "--mount", "--uts"]
        return [*enter, "sh", "-c", script, str(self.hosts_file), self.name]


class Network:
    """A context manager. The thread that enters it is on the switch, from where no host is ever cut off."""

    def __enter__(self):
        self._hosts, self._names, self._id = [], {}, f"batchwell-{secrets.token_hex(3)}"
        with ExitStack() as self._stack:
            self._hosts_file = Path(self._stack.enter_context(tempfile.TemporaryDirectory()), "hosts")
            self._hosts_file.touch()
            try:
                self._switch = self._add_namespace("switch")
                _run("ip", "-n", self._switch, "link", "add", "switch", "type", "bridge")
            except (OSError, subprocess.CalledProcessError) as error:
                cause = getattr(error, "stderr", None) or error
                raise NoNamespacesError(f"Network namespaces need root and iproute2: {cause}") from None
            self._bring_up(self._switch, "switch", f"{_SUBNET}.254")
            self._stack.enter_context(_entered(self._switch))
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def add_host(self, name):
        number = len(self._hosts) + 1
        host = Host(name, f"{_SUBNET}.{number}", self._add_namespace(name), self._hosts_file)
        peer = ["peer", "name", "eth0", "netns", host.namespace]
        _run("ip", "-n", self._switch, "link", "add", f"port{number}", "type", "veth", *peer)
        _run("ip", "-n", self._switch, "link", "set", f"port{number}", "master", "switch", "up")
        self._bring_up(host.namespace, "eth0", host.ip)
        self._hosts.append(host)
        self.set_name(name, [host])
        return host

    def set_name(self, name, hosts):
        """From now on, the name has the addresses of these hosts."""
        self._names[name] = hosts
        lines = [f"{host.ip} {name}\n" for name, hosts in self._names.items() for host in hosts]
        # One write in place, since the file is mounted and is being read.
        with self._hosts_file.open("r+") as file:
            file.write(("127.0.0.1 localhost\n" + "".join(lines)).ljust(4000) + "\n")

    @contextmanager
    def cut(self, host, others=None):
        """Packets between the host and the others, or all, vanish. Neither side gets an error."""
        others = others or [other for other in self._hosts if other != host]
        links = [(one, to) for other in others for one, to in [(host, other), (other, host)]]
        for one, to in links:
            _run("ip", "-n", one.namespace, "neigh", "replace", to.ip, "dev", "eth0", "lladdr", _NOBODY)
        try:
            yield
        finally:
            for one, to in links:
                _run("ip", "-n", one.namespace, "neigh", "delete", to.ip, "dev", "eth0")

    @contextmanager
    def slowed(self, host, megabits):
        """Throttle what the host sends. Yields whether the kernel could also delay it, which takes netem."""
        qdisc, rate = ["tc", "-n", host.namespace, "qdisc"], ["rate", f"{megabits}mbit"]
        root = ["dev", "eth0", "root"]
        netem = subprocess.run([*qdisc, "add", *root, "netem", "delay", "20ms", *rate], capture_output=True)
        if netem.returncode:
            _run(*qdisc, "add", *root, "tbf", *rate, "burst", "16k", "latency", "100ms")
        try:
            yield netem.returncode == 0
        finally:
            _run(*qdisc, "delete", *root)

    def _add_namespace(self, name):
        _run("ip", "netns", "add", namespace := f"{self._id}-{name}")
        self._stack.callback(_run, "ip", "netns", "delete", namespace)
        return namespace

    def _bring_up(self, namespace, device, ip):
        _run("ip", "-n", namespace, "address", "add", f"{ip}/24", "dev", device)
        for link in (device, "lo"):
            _run("ip", "-n", namespace, "link", "set", link, "up")


@contextmanager
def _entered(namespace):
    def enter(file):
        if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    with open("/proc/thread-self/ns/net") as own, open(f"/run/netns/{namespace}") as other:
        enter(other)
        try:
            yield
        finally:
            enter(own)
