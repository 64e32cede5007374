"""The files under deploy/: against a real API server, and run as processes. No image is built, and no pod runs."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tomllib
from datetime import UTC, datetime
from pathlib import Path

import pytest
import yaml

import gpu_etl as ge
from tests.jobs import digests, make_job
from tests.system.network import STORAGE, Network
from tests.system.processes import GPU_ETL, ROOT, Processes, free_ports, make_certificates, program, wait_for

OVERLAYS = sorted(path.name for path in (ROOT / "deploy/kubernetes/overlays").iterdir())


def built(overlay):
    command = [program("kubectl"), "kustomize", ROOT / "deploy/kubernetes/overlays" / overlay]
    return list(yaml.safe_load_all(subprocess.run(command, check=True, capture_output=True).stdout))


def pods(documents):
    """Each pod's spec, by its role."""
    found = {}
    for document in documents:
        if document["kind"] == "DaskJob":
            parts = document["spec"]["cluster"]["spec"] | {"job": document["spec"]["job"]}
            found |= {role: part["spec"] for role, part in parts.items()}
        elif document["kind"] in ("Job", "Deployment", "CronJob"):
            template = document["spec"].get("jobTemplate", document)["spec"]["template"]
            found[template["metadata"]["labels"].get("app.kubernetes.io/component", "job")] = template["spec"]
    return found


@pytest.fixture(scope="module")
def apply(tmp_path_factory):
    """A strict dry run of some documents, in a namespace under the restricted profile. It returns what was refused."""
    folder, (client, peer, port) = tmp_path_factory.mktemp("api"), free_ports(3)
    make_certificates(folder)
    (folder / "tokens.csv").write_text("test-token,admin,1,system:masters\n")
    etcd, server = f"http://127.0.0.1:{client}", f"https://127.0.0.1:{port}"

    def kubectl(*arguments, documents=()):
        access = "--kubeconfig=/dev/null", f"--server={server}", "--certificate-authority=ca.crt", "--token=test-token"
        command = [program("kubectl"), *access, "--cache-dir=cache", "--namespace=etl", *arguments]
        return subprocess.run(command, input=yaml.safe_dump_all(documents), cwd=folder, capture_output=True, text=True)

    def dry_run(documents):
        result = kubectl(
            "apply", "--dry-run=server", "--validate=strict", "--warnings-as-errors", "-f-", documents=documents
        )
        return result.stderr if result.returncode else None

    with Processes(folder) as running:
        urls = (
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls=http://127.0.0.1:{peer}",
        )
        running.start(program("etcd"), "--data-dir=etcd", *urls, cwd=folder)
        running.start(
            *(program("kube-apiserver"), f"--etcd-servers={etcd}", f"--secure-port={port}", "--bind-address=127.0.0.1"),
            *("--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none", "--token-auth-file=tokens.csv"),
            *("--tls-cert-file=tls.crt", "--tls-private-key-file=tls.key", "--service-cluster-ip-range=10.0.0.0/24"),
            *("--service-account-key-file=ca.key", "--service-account-signing-key-file=ca.key"),
            f"--service-account-issuer={server}",
            cwd=folder,
        )
        wait_for(lambda: kubectl("get", "--raw=/readyz").returncode == 0)
        [crds] = Path(os.environ["GPU_ETL_TOOLS"]).glob("operator/dask_kubernetes/**/crds")
        labels = [f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("warn", "enforce")]
        for arguments in (
            ["create", "namespace", "etl"],
            ["label", "namespace", "etl", *labels],
            ["create", "-f", crds],
        ):
            kubectl(*arguments).check_returncode()
        # `kubectl wait` fails at once on a definition that has no conditions yet, so it is asked until it succeeds.
        wait_for(lambda: kubectl("wait", "--for=condition=Established", "crd", "--all").returncode == 0)
        yield dry_run


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_the_api_server_accepts_it(apply, overlay):
    documents = built(overlay)
    assert apply(documents) is None
    # The profile does not look inside a DaskJob, so each pod is also tried in a Job.
    for spec in pods(documents).values():
        template = {"spec": spec | {"restartPolicy": "Never"}}
        assert (
            apply(
                [{"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "a"}, "spec": {"template": template}}]
            )
            is None
        )
        limits = spec["containers"][0]["resources"]["limits"]
        assert limits.keys() >= {"cpu", "memory"}
    has_card = any(
        "nvidia.com/gpu" in spec["containers"][0]["resources"]["limits"] for spec in pods(documents).values()
    )
    assert has_card == ("gpu" in overlay)


@pytest.mark.parametrize("overlay", ["cpu", "dask-operator"])
def test_the_api_server_would_refuse_a_misspelt_field(apply, overlay):
    pods(documents := built(overlay))["job"]["containers"][0]["arg"] = []
    assert "unknown field" in apply(documents)


def test_the_api_server_would_refuse_root(apply):
    del pods(documents := built("cpu"))["job"]["securityContext"]
    assert "restricted" in apply(documents)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A network with generated logs in its bucket, and the fingerprint of the same workflow on local files."""
    folder = tmp_path_factory.mktemp("site")
    subprocess.run(
        [sys.executable, ROOT / "benchmarks/make_data.py", folder, "900", "--files", "3", "--kinds", "gzip"], check=True
    )
    workflow = (ROOT / "deploy/kubernetes/base/workflow.yaml").read_text()
    (folder / "local.yaml").write_text(workflow.replace("s3://criteo/raw", "gzip").replace("s3://criteo/", ""))
    make_certificates(folder / "tls")
    with Processes(folder) as running:
        network = Network(running)
        network.serve_s3(folder / "s3", "criteo")
        network.upload(folder / "gzip", "criteo/raw")
        yield network, folder / "tls", ge.submit(folder / "local.yaml", engine="cpu")["outputs"]["train"]["fingerprint"]


def start_pod(machine, spec, documents, tls, injected):
    """As a kubelet would: its volumes in their places, its environment, and its arguments with $(NAME) filled in."""
    [container], volumes = spec["containers"], {volume["name"]: volume for volume in spec["volumes"]}
    config_maps = {d["metadata"]["name"]: d["data"] for d in documents if d["kind"] == "ConfigMap"}
    for mount in container["volumeMounts"]:
        volume, folder = volumes[mount["name"]], machine.disk / Path(mount["mountPath"]).relative_to("/mnt")
        shutil.copytree(tls, folder, dirs_exist_ok=True) if "secret" in volume else folder.mkdir(exist_ok=True)
        for name, text in config_maps[volume["configMap"]["name"]].items() if "configMap" in volume else ():
            (folder / name).write_text(text)
    assert [source["secretRef"]["name"] for source in container["envFrom"]] == ["gpu-etl-storage"]
    env = {"GPU_ETL_ENGINE": "", **STORAGE, **{e["name"]: e.get("value") for e in container["env"]}, **injected}
    arguments = [re.sub(r"\$\((\w+)\)", lambda match: env[match[1]], word) for word in container["args"]]
    env |= {"CUDA_VISIBLE_DEVICES": "", "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    return machine.start(*container.get("command", GPU_ETL), *arguments, env=env)


def test_the_nightly_job_takes_the_day_before_its_scheduled_time(site):
    network, tls, _ = site
    [document] = [document for document in built("nightly") if document["kind"] == "CronJob"]
    assert document["spec"]["concurrencyPolicy"] == "Forbid"
    documents, machine = built("cpu"), network.machine()
    start_pod(machine, pods(documents)["job"], documents, tls, {}).ends_with(0)
    network.hub.python(
        "import s3fs; fs = s3fs.S3FileSystem(); days = 'criteo/logs/dt=2026-03-0'\n"
        "for f in fs.find('criteo/features/workflow'): fs.copy(f, f.replace('/workflow/', '/2026-02-28/workflow/'))\n"
        "for n in range(6): fs.pipe(f'{days}1/{n}.gz', fs.cat(f'criteo/raw/day_000{n % 3}.gz'))\n"
        "fs.pipe(days + '2/0.gz', fs.cat('criteo/raw/day_0000.gz'))\n"
        "fs.pipe({days + '1/_SUCCESS': b'', days + '2/_SUCCESS': b''})"
    )
    documents = built("nightly")

    def start(day):
        minute = int(datetime(2026, 3, day, 3, tzinfo=UTC).timestamp()) // 60
        return start_pod(machine, pods(documents)["job"], documents, tls, {"JOB_NAME": f"gpu-etl-{minute}"})

    summary = json.loads(start(2).ends_with(0).stdout)
    assert (summary["output"], summary["outputs"]["day"]["rows"]) == ("s3://criteo/features/2026-03-01", 1800)
    assert "day has 300 rows, and min_rows is 1,000" in start(3).ends_with(3).stderr
    network.hub.python("import s3fs; s3fs.S3FileSystem().rm('criteo/features', recursive=True)")


@pytest.mark.parametrize("overlay", [overlay for overlay in OVERLAYS if overlay != "nightly"])
def test_each_container_runs(site, overlay):
    network, tls, fingerprint = site
    documents, head = built(overlay), network.machine()
    specs, hosts = pods(documents), f"{head.address} gpu-etl-scheduler"
    operator = {"DASK_SCHEDULER_ADDRESS": "tcp://gpu-etl-scheduler:8786", "DASK_WORKER_NAME": "one"}
    machines = {role: head if role == "scheduler" else network.machine(hosts) for role in specs}

    def start(role):
        return start_pod(
            machines[role],
            specs[role],
            documents,
            tls,
            operator if "operator" in overlay and role != "scheduler" else {},
        )

    if "gpu" in overlay:  # with no card, it must fail and not fall back
        assert "The GPU engine cannot run" in start("worker" if "worker" in specs else "job").ends_with(1).stderr
        return
    started = {role: start(role) for role in specs}
    summary = json.loads(started["job"].ends_with(0).stdout)
    assert summary["outputs"]["train"]["fingerprint"] == fingerprint
    assert ("1 worker at" in summary["cluster"]) == ("worker" in specs)
    assert json.loads(start("job").ends_with(0).stdout)["status"] == "already done"
    for role, process in started.items():
        assert all(json.loads(line)["level"] for line in process.stderr.splitlines())
        if role != "job":
            container = specs[role]["containers"][0]
            probe, ports = (
                container["livenessProbe"]["httpGet"],
                {p["name"]: p["containerPort"] for p in container.get("ports", ())},
            )
            url = f"http://{machines[role].address}:{ports.get(probe['port'], probe['port'])}{probe['path']}"
            assert (
                network.hub.python(
                    f"import urllib.request as u; print(u.build_opener(u.ProxyHandler({{}})).open('{url}').status)"
                )
                == "200\n"
            )
    for process in started.values():
        process.kill()
    network.hub.python("import s3fs; s3fs.S3FileSystem().rm('criteo/features', recursive=True)")


@pytest.mark.parametrize("kind", ["cpu", "gpu"])
def test_a_dockerfile_names_what_exists(kind):
    text = (ROOT / f"deploy/docker/{kind}.Dockerfile").read_text()
    copied = {word for line in re.findall(r"^COPY (.*) \S+$", text, re.MULTILINE) for word in line.split()}
    allowed = set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert {"gpu_etl", "pyproject.toml", project["readme"]} <= copied <= allowed <= set(os.listdir(ROOT))
    extras = re.search(r"\.\[(.*?)\]", text.replace("${RAPIDS_EXTRA}", "gpu"))[1].split(",")
    assert set(extras) <= project["optional-dependencies"].keys()
    assert f"USER {pods(built(kind))['job']['securityContext']['runAsUser']}\n" in text


def test_a_dask_job_that_fails_ends_its_pod():
    """The operator removes the cluster when the pod's phase is Failed, which one that restarts never reaches."""
    assert pods(built("dask-operator"))["job"]["restartPolicy"] == "Never"


def test_the_gpu_image_looks_where_gke_mounts_the_driver():
    assert "ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64" in (ROOT / "deploy/docker/gpu.Dockerfile").read_text()


def test_a_commit_finishes_when_slurm_signals_the_job_and_the_script_too(processes, here):
    """This `gpu-etl` signals its whole process group in the middle of its commit."""
    expected = make_job(rows=9)
    saboteur = f'exec {sys.executable} -m tests.system.saboteur commit 5 SIGTERM "-$PPID" "$@"'
    (here / "gpu-etl").write_text(f"#!/bin/sh\n{saboteur}\n")
    (here / "gpu-etl").chmod(0o755)
    env = {"PATH": f"{here}:{os.environ['PATH']}"}
    job = processes.start("bash", ROOT / "deploy/slurm/submit.sbatch", "job.yaml", env=env).ends_with(0)
    assert ("sabotaged" in job.stderr, digests()) == (True, expected)


def test_the_slurm_script_requeues_and_resumes(processes, here):
    """With a mock of scontrol."""
    expected = make_job(rows=60_000)
    (here / "scontrol").write_text('#!/bin/sh\necho "$@" >> requeued\n')
    (here / "scontrol").chmod(0o755)
    env = {"PATH": f"{here}:{Path(sys.executable).parent}:{os.environ['PATH']}", "SLURM_JOB_ID": "42"}
    command = "bash", ROOT / "deploy/slurm/submit.sbatch", "job.yaml"
    first = processes.start(*command, env=env)
    wait_for(lambda: "merge train" in first.stderr)
    first.popen.send_signal(signal.SIGUSR1)
    first.ends_with(130)
    again = processes.start(*command, env=env).ends_with(0)
    assert (
        (here / "requeued").read_text(),
        digests(),
        "unpack" in again.stderr.replace("unpack train: 1 of 1", ""),
    ) == ("requeue 42\n", expected, False)
