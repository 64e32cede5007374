"""Whether this machine could run the GPU engine, and cuDF with it, as far as NVML and the list of packages can tell."""

import importlib.metadata
import importlib.util
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from gpu_etl.engines.gpu.hardware import Card, Hardware, pick_cards, read_hardware

Version = tuple[int, ...]


class Support(NamedTuple):
    """The oldest driver and cards that one major version of CUDA can be used with."""

    driver: int
    capability: Version
    cudf_capability: Version


SUPPORT = {12: Support(535, (6, 0), (7, 0)), 13: Support(580, (7, 5), (7, 5))}
RAPIDS = 26, 10
CUPY = 14, 1  # before it, a sort that ran out of memory returned a wrong order and no error
NUMBA_CUDA = 0, 30
# numba-cuda up to this version uses `np.row_stack`, so no kernel compiles with the NumPy that removed it.
NUMBA_CUDA_WITH_ROW_STACK, NUMPY_WITHOUT_ROW_STACK = (0, 30), (2, 5)

MODULES = {"cupy": "CuPy", "numba_cuda": "numba-cuda", "rmm": "RMM"}
_PACKAGES = (
    *(name + suffix for name in ("cudf", "dask-cudf", "rmm") for suffix in ("", "-cu12", "-cu13")),
    *("cupy", "cupy-cuda12x", "cupy-cuda13x", "dask-cuda", "numba-cuda", "cuda-bindings", "numpy"),
)


@dataclass(frozen=True)
class Problem:
    """Why something cannot be used, and what the user can do about it."""

    reason: str
    fix: str


@dataclass(frozen=True)
class Verdict:
    """What a machine has, and whether the GPU engine and cuDF can run on it."""

    hardware: Hardware
    packages: Mapping[str, str]
    problem: Problem | None = None  # why the GPU engine cannot run
    cudf_problem: Problem | None = None  # why it runs without cuDF
    cards: tuple[Card, ...] = ()  # the ones to use
    memory: int = 0  # that the engine can allocate, once a trial has run
    traceback: str | None = None  # of a trial that failed

    def failed(self, reason: str, fix: str) -> "Verdict":
        """Give this verdict with a problem that rules the engine out."""
        return replace(self, problem=Problem(reason, fix), cudf_problem=None, cards=())


def installed_packages() -> dict[str, str]:
    """Give the version of each relevant package that is installed, without importing any."""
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
    """Judge this machine without making a CUDA context.

    Without `devices`, cards that are too old are passed over. `first_only` is for a worker, which computes on its first
    visible card. `modules` are the ones that must be installed, with their names for a message.
    """
    verdict = Verdict(read_hardware(), installed_packages())
    if problem := _missing_hardware(verdict.hardware):
        return replace(verdict, problem=problem)

    visible = verdict.hardware.cards
    cards = pick_cards(visible, devices) if devices else visible[: 1 if first_only else None]
    support = SUPPORT[_cuda_version(verdict.packages)]
    new_enough = tuple(card for card in cards if card.capability >= support.capability)
    cards = cards if devices or not new_enough else new_enough
    if problem := _unsupported_hardware(verdict, cards) or _unfit_packages(verdict, cards, modules):
        return replace(verdict, problem=problem)
    return replace(verdict, cards=tuple(cards), cudf_problem=_cudf_problem(verdict, cards))


def _missing_hardware(hardware: Hardware) -> Problem | None:
    """Give the problem if there is no working driver, or no visible card."""
    if hardware.visible is not None and not hardware.visible.strip():
        return Problem("CUDA_VISIBLE_DEVICES is empty, which hides every GPU", "unset CUDA_VISIBLE_DEVICES")
    if hardware.error:
        return Problem(f"the NVIDIA driver does not answer ({hardware.error})", "see what nvidia-smi says")
    if hardware.driver is None:
        return Problem(
            "there is no NVIDIA driver",
            f"on a machine with an NVIDIA card, install driver {SUPPORT[12].driver} or newer, or start the container "
            "with --gpus all",
        )
    if hardware.cards:
        return None
    if hardware.visible is None:
        return Problem("the NVIDIA driver finds no GPU", "see what nvidia-smi says")
    return Problem(f"CUDA_VISIBLE_DEVICES={hardware.visible} names no GPU", "unset CUDA_VISIBLE_DEVICES")


def _unsupported_hardware(verdict: Verdict, cards: Sequence[Card]) -> Problem | None:
    """Give the problem if a card or the driver is too old for the installed CUDA packages."""
    hardware = verdict.hardware
    cuda = _cuda_version(verdict.packages)
    support = SUPPORT[cuda]
    install = install_command(verdict, cards)
    for card in cards:
        if card.capability < support.capability:
            suits_12 = card.capability >= SUPPORT[12].capability
            return Problem(
                f"{card} is too old: it has compute capability {_dotted(card.capability)}, and the GPU engine on "
                f"CUDA {cuda} needs {_dotted(support.capability)}",
                install if suits_12 else "use a Pascal card (P4 or P100) or a newer one",
            )
    driver = _numbers(hardware.driver or "")[0]
    # A data-centre driver with the compatibility package runs a newer CUDA than its own number suggests.
    if driver < support.driver and hardware.cuda <= (cuda, 0):
        return Problem(
            f"CUDA mismatch: the packages for CUDA {cuda} need driver {support.driver} or newer, "
            f"and this is {hardware.driver}",
            install if driver >= SUPPORT[12].driver else f"install NVIDIA driver {SUPPORT[12].driver} or newer",
        )
    return None


def _unfit_packages(verdict: Verdict, cards: Sequence[Card], modules: Mapping[str, str]) -> Problem | None:
    """Give the problem if a package is missing, too old, or known not to work with another."""
    packages = verdict.packages
    for module, name in modules.items():
        if not is_importable(module):
            return Problem(f"{name} is not installed", install_command(verdict, cards))
    for name, version in packages.items():
        if name.startswith("cupy") and _numbers(version)[:2] < CUPY:
            return Problem(f"CuPy {version} is older than {_dotted(CUPY)}", f"pip install '{name}>={_dotted(CUPY)}'")
    numpy = packages.get("numpy", "")
    numba_cuda = packages.get("numba-cuda", "")
    if _numbers(numba_cuda)[:2] < NUMBA_CUDA:
        wanted = _dotted(NUMBA_CUDA)
        return Problem(f"numba-cuda {numba_cuda} is older than {wanted}", f"pip install 'numba-cuda>={wanted}'")
    if _numbers(numpy)[:2] >= NUMPY_WITHOUT_ROW_STACK and _numbers(numba_cuda)[:2] <= NUMBA_CUDA_WITH_ROW_STACK:
        return Problem(
            f"numba-cuda {numba_cuda} cannot compile kernels with NumPy {numpy}",
            f"pip install 'numpy<{_dotted(NUMPY_WITHOUT_ROW_STACK)}'",
        )
    return None


def _cudf_problem(verdict: Verdict, cards: Sequence[Card]) -> Problem | None:
    """Give the problem if cuDF cannot be used on these cards, or is missing or too old."""
    needed = SUPPORT[_cuda_version(verdict.packages)].cudf_capability
    for card in cards:
        if card.capability < needed:
            return Problem(
                f"{card} has compute capability {_dotted(card.capability)}, and cuDF needs {_dotted(needed)}",
                "use a Volta card (V100) or a newer one",
            )
    if not is_importable("cudf"):
        return Problem("cuDF is not installed", install_command(verdict, cards))
    for name, version in verdict.packages.items():
        if name.startswith("cudf") and _numbers(version)[:2] < RAPIDS:
            return Problem(f"cuDF {version} is older than {_dotted(RAPIDS)}", install_command(verdict, cards))
    return None


def install_command(verdict: Verdict, cards: Sequence[Card]) -> str:
    """Give the command that installs RAPIDS, and with it all that the engine needs.

    It is for the CUDA that is installed, if that suits this driver and these cards; else for 12, which suits the most.
    """
    installed = _cuda_version(verdict.packages)
    suits_13 = verdict.hardware.cuda >= (13, 0) and all(card.capability >= SUPPORT[13].capability for card in cards)
    cuda = 13 if installed == 13 and suits_13 else 12
    wanted = (f"cudf-cu{cuda}", f"dask-cudf-cu{cuda}", "dask-cuda")
    command = "pip install " + " ".join(f"'{name}=={_dotted(RAPIDS)}.*'" for name in wanted)
    return command if installed == cuda else f"in a new environment, {command}"


def _cuda_version(packages: Mapping[str, str]) -> int:
    """Give the major version of CUDA that the packages are built for, or 12 if there are none."""
    for cuda in SUPPORT:
        if f"cupy-cuda{cuda}x" in packages:
            return cuda
    bindings = _numbers(packages.get("cuda-bindings", ""))[0]  # conda's packages have no suffix
    return bindings if "cupy" in packages and bindings in SUPPORT else 12


def _numbers(version: str) -> Version:
    """Give the numbers in a version string, for comparing. With none, it gives (0,)."""
    return tuple(map(int, re.findall(r"\d+", version))) or (0,)


def _dotted(version: Version) -> str:
    return ".".join(map(str, version))
