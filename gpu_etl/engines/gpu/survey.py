"""Whether this machine could run the GPU engine, as far as NVML and the list of packages can tell."""

import importlib.metadata
import importlib.util
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from gpu_etl.engines.gpu.hardware import Card, Hardware, pick_cards, read_hardware

RAPIDS = 26, 10
CUPY = 14, 1  # before it, a sort that ran out of memory returned a wrong order and no error
# For each major version of CUDA: the oldest driver, and the lowest compute capability, that RAPIDS supports.
SUPPORT = {12: (535, (7, 0)), 13: (580, (7, 5))}
MODULES = {"cudf": "cuDF", "dask_cudf": "dask-cudf"}
_PACKAGES = (
    *(name + suffix for name in ("cudf", "dask-cudf", "rmm") for suffix in ("", "-cu12", "-cu13")),
    *("cupy", "cupy-cuda12x", "cupy-cuda13x", "dask-cuda", "numba-cuda", "cuda-bindings"),
)


@dataclass(frozen=True)
class Problem:
    reason: str
    fix: str


@dataclass(frozen=True)
class Verdict:
    hardware: Hardware
    packages: Mapping[str, str]
    problem: Problem | None
    cards: tuple[Card, ...] = ()  # the ones to use
    memory: int = 0  # that the engine can allocate, once a trial has run
    traceback: str | None = None  # of a trial that failed

    def failed(self, reason: str, fix: str) -> "Verdict":
        return replace(self, problem=Problem(reason, fix), cards=())


def installed_packages() -> dict[str, str]:
    versions = {}
    for name in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def is_importable(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ValueError:  # it is imported, and has no spec
        return True


def survey(devices: Sequence[str] = (), *, first_only: bool = False, modules: Mapping[str, str] = MODULES) -> Verdict:
    """Without `devices`, cards that are too old are passed over. A worker has only its first visible card."""
    hardware = read_hardware()
    verdict = Verdict(hardware, installed_packages(), None)
    if hardware.visible is not None and not hardware.visible.strip():
        return verdict.failed("CUDA_VISIBLE_DEVICES is empty, which hides every GPU", "unset CUDA_VISIBLE_DEVICES")
    if hardware.error:
        return verdict.failed(f"the NVIDIA driver does not answer ({hardware.error})", "see what nvidia-smi says")
    if hardware.driver is None:
        return verdict.failed(
            "there is no NVIDIA driver",
            f"on a machine with an NVIDIA card, install driver {SUPPORT[12][0]} or newer, or start the container "
            "with --gpus all",
        )
    if not hardware.cards:
        if hardware.visible is None:
            return verdict.failed("the NVIDIA driver finds no GPU", "see what nvidia-smi says")
        return verdict.failed(f"CUDA_VISIBLE_DEVICES={hardware.visible} names no GPU", "unset CUDA_VISIBLE_DEVICES")
    cards = pick_cards(hardware.cards, devices) if devices else hardware.cards[: 1 if first_only else None]
    return _judge(verdict, cards, all_needed=bool(devices), modules=modules)


def _judge(verdict: Verdict, cards: Sequence[Card], all_needed: bool, modules: Mapping[str, str]) -> Verdict:
    hardware, (cudf_version, built_for) = verdict.hardware, _cudf_build(verdict.packages)
    driver = _numbers(hardware.driver or "")[0]
    install = install_command(verdict, cards)
    cuda = built_for if built_for in SUPPORT else min(SUPPORT)
    least_driver, least_capability = SUPPORT[cuda]
    old = [card for card in cards if card.capability < least_capability]
    if len(old) == len(cards) or (old and all_needed):
        has, needs = (".".join(map(str, capability)) for capability in (old[0].capability, least_capability))
        return verdict.failed(
            f"{old[0]} is too old: it has compute capability {has}, and cuDF for CUDA {cuda} needs {needs}",
            install if old[0].capability >= SUPPORT[12][1] else "use a Volta card (V100) or a newer one",
        )
    # A data-centre driver with the compatibility package runs a newer CUDA than its own number suggests.
    if driver < least_driver and hardware.cuda <= (cuda, 0):
        return verdict.failed(
            f"CUDA mismatch: cuDF for CUDA {cuda} needs driver {least_driver} or newer, and this is {hardware.driver}",
            install if driver >= SUPPORT[12][0] else f"install NVIDIA driver {SUPPORT[12][0]} or newer",
        )
    for module, name in modules.items():
        if not is_importable(module):
            return verdict.failed(f"{name} is not installed", install)
    if cudf_version and _numbers(cudf_version)[:2] < RAPIDS:
        return verdict.failed(f"cuDF {cudf_version} is older than {RAPIDS[0]}.{RAPIDS[1]}", install)
    for name, version in verdict.packages.items():
        if name.startswith("cupy") and _numbers(version)[:2] < CUPY:
            least = ".".join(map(str, CUPY))
            return verdict.failed(f"CuPy {version} is older than {least}", f"pip install '{name}>={least}'")
    return replace(verdict, cards=tuple(card for card in cards if card not in old))


def install_command(verdict: Verdict, cards: Sequence[Card]) -> str:
    """For the CUDA that is installed, if it suits this driver and these cards; else for 12, which suits the most."""
    built_for = _cudf_build(verdict.packages)[1]
    suits_13 = verdict.hardware.cuda >= (13, 0) and all(card.capability >= SUPPORT[13][1] for card in cards)
    cuda = 13 if built_for == 13 and suits_13 else 12
    wanted = (f"cudf-cu{cuda}", f"dask-cudf-cu{cuda}", "dask-cuda")
    command = "pip install " + " ".join(f"'{name}=={RAPIDS[0]}.{RAPIDS[1]}.*'" for name in wanted)
    return command if built_for in (None, cuda) else f"in a new environment, {command}"


def _cudf_build(packages: Mapping[str, str]) -> tuple[str | None, int | None]:
    """cuDF's version and its CUDA's. Conda's package has no suffix."""
    for cuda in SUPPORT:
        if version := packages.get(f"cudf-cu{cuda}"):
            return version, cuda
    bindings = packages.get("cuda-bindings") if "cudf" in packages else None
    return packages.get("cudf"), _numbers(bindings)[0] if bindings else None


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version))) or (0,)
