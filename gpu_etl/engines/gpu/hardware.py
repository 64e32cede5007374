"""What NVML says of this machine's driver and cards. Asking it creates no CUDA context."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import psutil
import pynvml

from gpu_etl.core.errors import ClusterError, WorkflowError

UNIFIED_SHARE = 0.5  # of the host's memory, for a GPU that has none of its own


@dataclass(frozen=True)
class Card:
    """One GPU, or one MIG instance, with its memory in bytes."""

    index: int  # as nvidia-smi numbers it
    uuid: str
    name: str
    capability: tuple[int, int]
    total: int
    free: int
    shares_host_memory: bool = False  # as on a DGX Spark, where `total` is the share that we let the GPU have

    @property
    def device(self) -> str:
        """Its name in CUDA_VISIBLE_DEVICES, under CUDA_DEVICE_ORDER=PCI_BUS_ID. A MIG instance has no index."""
        return self.uuid if _is_mig(self.uuid) else str(self.index)

    def __str__(self) -> str:
        return f"GPU {self.index} ({self.name})"

    def answers_to(self, device: str) -> bool:
        """Tell whether this is the card that an index, or the start of a UUID, names."""
        return device == str(self.index) or (not device.isdigit() and self.uuid.startswith(device))


@dataclass(frozen=True)
class Hardware:
    """This machine's NVIDIA driver and cards. With no driver, `driver` is None."""

    driver: str | None = None
    cuda: tuple[int, int] = (0, 0)  # the newest that the driver runs
    cards: tuple[Card, ...] = ()  # the visible ones, in the order of CUDA_VISIBLE_DEVICES
    visible: str | None = None  # that variable
    error: str | None = None  # from a driver that is there but does not answer


@contextmanager
def _nvml() -> Iterator[None]:
    pynvml.nvmlInit()
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


def read_hardware() -> Hardware:
    """Ask NVML for the driver and the visible cards. A missing or broken driver is described, and not raised."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    try:
        with _nvml():
            major, rest = divmod(pynvml.nvmlSystemGetCudaDriverVersion(), 1000)
            return Hardware(pynvml.nvmlSystemGetDriverVersion(), (major, rest // 10), tuple(_cards(visible)), visible)
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
        return Hardware(visible=visible)
    except pynvml.NVMLError as error:
        return Hardware(visible=visible, error=str(error))


def _cards(visible: str | None) -> Iterator[Card]:
    """Yield the cards that CUDA_VISIBLE_DEVICES names, or all. Like CUDA, stop at an entry that names none."""
    cards = []
    if not _is_mig(visible):
        cards = [_card(pynvml.nvmlDeviceGetHandleByIndex(n)) for n in range(pynvml.nvmlDeviceGetCount())]
    devices = [card.uuid for card in cards] if visible is None else [name.strip() for name in visible.split(",")]
    for device in devices:
        if _is_mig(device):
            handle = pynvml.nvmlDeviceGetHandleByUUID(device)
            yield _card(handle, pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle))
        elif device and (found := [card for card in cards if card.answers_to(device)]):
            yield found[0]
        else:
            return


def _is_mig(device: str | None) -> bool:
    return bool(device and device.startswith("MIG-"))


def _card(handle: Any, parent: Any = None) -> Card:
    """Describe the card of an NVML handle. For a MIG instance, `parent` is the handle of the whole card."""
    whole = handle if parent is None else parent
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(whole)
    names = pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle)
    memory = _memory(handle)
    return Card(
        pynvml.nvmlDeviceGetIndex(whole), *names, (major, minor), memory.total, memory.free, memory.is_the_hosts
    )


class _Memory(NamedTuple):
    total: int
    free: int
    is_the_hosts: bool


def _memory(handle: Any) -> _Memory:
    """Give a card's memory; or, if it has none of its own, its share of the host's."""
    try:
        own = pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError_NotSupported:
        host = psutil.virtual_memory()
        share = int(host.total * UNIFIED_SHARE)
        return _Memory(share, min(share, host.available), is_the_hosts=True)
    return _Memory(own.total, own.free, is_the_hosts=False)


def pick_cards(cards: Sequence[Card], devices: Sequence[str]) -> list[Card]:
    """Give the cards that the `devices` option names, in its order and each once."""
    for device in devices:
        if not any(card.answers_to(device) for card in cards):
            raise WorkflowError(f"devices names {device}, but the visible cards are {', '.join(map(str, cards))}.")
    return list(dict.fromkeys(next(card for card in cards if card.answers_to(device)) for device in devices))


def pynvml_mem_size(kind: str = "total", index: int = 0) -> int:
    """Give the "total" or "free" bytes of the card that nvidia-smi numbers `index`. It creates no CUDA context."""
    _check_kind(kind)
    try:
        with _nvml():
            return int(getattr(_memory(pynvml.nvmlDeviceGetHandleByIndex(index)), kind))
    except pynvml.NVMLError as error:
        raise ClusterError(f"NVML cannot read GPU {index}: {error}. `gpu-etl doctor` says more.") from None


def device_mem_size(kind: str = "total", cpu: bool = False) -> int:
    """Give the "total" or "free" bytes of the first visible card, or with `cpu` the host's. It creates no CUDA context.

    >>> device_mem_size("free", cpu=True) <= device_mem_size("total", cpu=True)
    True
    """
    _check_kind(kind)
    if cpu:
        return int(getattr(psutil.virtual_memory(), "total" if kind == "total" else "available"))
    if not (cards := read_hardware().cards):
        raise ClusterError("No GPU is visible. `gpu-etl doctor` says why; cpu=True gives the host's memory.")
    return int(getattr(cards[0], kind))


def _check_kind(kind: str) -> None:
    if kind not in ("total", "free"):
        raise WorkflowError(f"kind is {kind!r}, and must be 'total' or 'free'.")
