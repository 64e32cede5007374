"""Machines made of namespaces. Each has its own address and its own disk at /mnt, and no way out of their network."""

import os
import subprocess
import sys
from pathlib import Path

from tests.system.processes import CREDENTIALS, s3_server, wait_for

HUB = "10.77.0.1"
STORAGE = CREDENTIALS | {"AWS_ENDPOINT_URL": f"http://{HUB}:8333"}
_ROOT = os.geteuid() == 0


class Machine:
    def __init__(self, processes, launcher, address):
        self._processes, self.address = processes, address
        holder = processes.start(*launcher, "--net", "--mount", "sh", "-c", "echo made; exec sleep 3600")
        assert wait_for(lambda: holder.stdout or holder.stderr) == "made\n"
        user = [] if _ROOT else ["--user", "--preserve-credentials"]
        self.pid, self.enter = holder.pid, ["nsenter", f"--target={holder.pid}", *user, "--net", "--mount"]
        self.shell("ip link set lo up && mount -t tmpfs disk /mnt")
        self.disk = Path(f"/proc/{self.pid}/root/mnt")

    def shell(self, script):
        subprocess.run([*self.enter, "sh", "-c", script], check=True)

    def start(self, *command, env=None):
        return self._processes.start(*self.enter, "env", "--chdir=/mnt", *command, env={"TMPDIR": "/mnt"} | (env or {}))

    def python(self, code):
        return self.start(sys.executable, "-c", code, env=STORAGE).ends_with(0).stdout


class Network:
    """The hub has the bridge, and runs the S3 server."""

    def __init__(self, processes):
        self._processes, self._count = processes, 1
        self.hub = Machine(processes, ["unshare", *([] if _ROOT else ["--map-root-user"])], HUB)
        self.hub.shell(f"ip link add name hub type bridge && ip addr add {HUB}/24 dev hub && ip link set hub up")

    def machine(self, hosts=""):
        self._count += 1
        machine, link = (
            Machine(self._processes, [*self.hub.enter, "unshare"], f"10.77.0.{self._count}"),
            f"to{self._count}",
        )
        self.hub.shell(
            f"ip link add name {link} type veth peer name eth0 netns {machine.pid} && ip link set {link} master hub up"
        )
        (machine.disk / "hosts").write_text(f"127.0.0.1 localhost\n{machine.address} {os.uname().nodename}\n{hosts}\n")
        machine.shell(
            f"ip addr add {machine.address}/24 dev eth0 && ip link set eth0 up && mount --bind /mnt/hosts /etc/hosts"
        )
        return machine

    def serve_s3(self, folder, bucket):
        self.hub.start(*s3_server(folder, HUB, [9333, 8080, 8888, 8333]), env=CREDENTIALS)
        self.hub.python(
            "import contextlib, s3fs\n"
            "from tests.system.processes import wait_for\n"
            "def ready():\n"
            "    with contextlib.suppress(Exception):\n"
            f"        (fs := s3fs.S3FileSystem()).makedirs('{bucket}', exist_ok=True)\n"
            f"        return fs.pipe_file('{bucket}/ready', b'!')\n"
            "wait_for(ready)"
        )

    def upload(self, folder, path):
        self.hub.python(f"import s3fs; s3fs.S3FileSystem().put('{folder}/', '{path}/', recursive=True)")
