"""Real processes, each in a group of its own, so that a test ends exactly what it started."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from distributed import Client

ROOT = Path(__file__).parents[2]
GPU_ETL = [sys.executable, "-m", "gpu_etl"]


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.05)
    return found


@contextmanager
def jobs_held(address):
    """Until the block ends, a job on that cluster gets no further than its first rows, however fast the machine."""

    def hold(flag):
        from gpu_etl.execution.signals import Channel

        def advance(channel, *done, plain=Channel.advance):
            plain(channel, *done)
            while flag.exists():
                time.sleep(0.01)
                channel.check()

        Channel.advance = advance

    flag = Path("held").absolute()
    flag.touch()
    with Client(address, set_as_default=False) as client:
        client.run(hold, flag)
    try:
        yield
    finally:
        flag.unlink()


def free_ports(count):
    """SeaweedFS also takes each port + 10000."""
    ports = []
    for port in range(21000 + os.getpid() % 500 * 10, 30000):
        with suppress(OSError), socket.socket() as low, socket.socket() as high:
            low.bind(("127.0.0.1", port))
            high.bind(("127.0.0.1", port + 10000))
            ports.append(port)
        if len(ports) == count:
            return ports
    raise AssertionError("no free ports")


def program(name):
    """`make test-system` installs the servers, and puts them on the path."""
    return shutil.which(name) or pytest.fail(f"{name} is not on the path: run these tests with `make test-system`")


class Process:
    def __init__(self, command, log, env, cwd):
        self._out, self._err = log.with_suffix(".out"), log.with_suffix(".err")
        with self._out.open("w") as out, self._err.open("w") as err:
            environment = os.environ | {"PYTHONPATH": str(ROOT), "GPU_ETL_ENGINE": "cpu"} | env
            self.popen = subprocess.Popen(
                list(map(str, command)), stdout=out, stderr=err, env=environment, cwd=cwd, start_new_session=True
            )
        self.pid = self.popen.pid

    @property
    def stdout(self):
        return self._out.read_text()

    @property
    def stderr(self):
        return self._err.read_text()

    def ends_with(self, *statuses, seconds=120):
        with suppress(subprocess.TimeoutExpired):
            self.popen.wait(seconds)
        assert self.popen.returncode in statuses, f"{self.popen.returncode}\n{self.stdout}{self.stderr}"
        return self

    def first_line(self):
        wait_for(lambda: "\n" in self.stdout or self.popen.poll() is not None)
        assert self.stdout, self.stderr
        return json.loads(self.stdout.splitlines()[0])

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self.popen.wait()


class Processes:
    def __init__(self, logs):
        self._logs, self.started = logs, []

    def start(self, *command, env=None, cwd=None):
        self.started.append(Process(command, self._logs / str(len(self.started)), env or {}, cwd))
        return self.started[-1]

    def gpu_etl(self, *arguments, **options):
        return self.start(*GPU_ETL, *arguments, **options)

    def cluster(self, *flags):
        """The process, and its scheduler's address."""
        process = self.gpu_etl("cluster", "--port", 0, "--json", *flags)
        return process, process.first_line()["scheduler"]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in reversed(self.started):
            process.kill()


def make_certificates(folder):
    """An authority and one certificate that it signed, named as in a Kubernetes TLS Secret."""
    folder.mkdir(exist_ok=True)
    new = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "2"]
    authority = ["-subj", "/CN=authority", "-addext", "keyUsage=keyCertSign", "-keyout", "ca.key", "-out", "ca.crt"]
    signed = ["-subj", "/CN=gpu-etl", "-CA", "ca.crt", "-CAkey", "ca.key", "-keyout", "tls.key", "-out", "tls.crt"]
    for arguments in (authority, [*signed, "-addext", "subjectAltName=IP:127.0.0.1"]):
        subprocess.run([*new, *arguments], cwd=folder, check=True, capture_output=True)
    return ["--tls-ca-file", folder / "ca.crt", "--tls-cert", folder / "tls.crt", "--tls-key", folder / "tls.key"]


CREDENTIALS = {"AWS_ACCESS_KEY_ID": "test-key-4711", "AWS_SECRET_ACCESS_KEY": "test-secret-0815"}


def s3_server(folder, host, ports):
    """SeaweedFS's command line."""
    folder.mkdir()
    names = "master.port", "volume.port", "filer.port", "s3.port"
    return [
        *(program("weed"), "server", f"-dir={folder}", f"-ip={host}", f"-ip.bind={host}", "-master.telemetry=false"),
        *(f"-{name}={port}" for name, port in zip(names, ports, strict=True)),
        *("-s3", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=64", "-volume.max=100"),
    ]
