"""NVML. `tests.stand_in.machine` says what it sees."""

from types import SimpleNamespace

from pynvml import (
    NVML_ERROR_INVALID_ARGUMENT,
    NVMLError,
    NVMLError_DriverNotLoaded,
    NVMLError_LibraryNotFound,
    NVMLError_NotSupported,
)

_machine = None


def card(name="Stand-in", capability=(8, 0), total=16 * 10**9, taken=0, uuid=None):
    """A card whose `total` is None has no memory of its own."""
    return SimpleNamespace(name=name, capability=capability, total=total, free=total and total - taken, uuid=uuid)


def nvmlInit():
    if _machine.driver is None or isinstance(_machine.driver, Exception):
        raise _machine.driver or NVMLError_LibraryNotFound()


def nvmlShutdown():
    pass


def nvmlSystemGetDriverVersion():
    return _machine.driver


def nvmlSystemGetCudaDriverVersion():
    return _machine.cuda


def nvmlDeviceGetCount():
    return len(_machine.cards)


def nvmlDeviceGetHandleByIndex(index):
    if index >= len(_machine.cards):
        raise NVMLError(NVML_ERROR_INVALID_ARGUMENT)
    return _machine.cards[index]


def nvmlDeviceGetHandleByUUID(uuid):
    """Any MIG name gives a seventh of the first card."""
    return card("Stand-in MIG", capability=None, total=_machine.cards[0].total // 7, uuid=uuid)


def nvmlDeviceGetDeviceHandleFromMigDeviceHandle(migDevice):
    return _machine.cards[0]


def nvmlDeviceGetIndex(handle):
    return [known is handle for known in _machine.cards].index(True)


def nvmlDeviceGetUUID(handle):
    return handle.uuid or f"GPU-{nvmlDeviceGetIndex(handle):08x}"


def nvmlDeviceGetName(handle):
    return handle.name


def nvmlDeviceGetCudaComputeCapability(handle):
    return handle.capability


def nvmlDeviceGetMemoryInfo(handle):
    if handle.total is None:
        raise NVMLError_NotSupported()
    return handle


__all__ = ["NVMLError", "NVMLError_DriverNotLoaded", "NVMLError_LibraryNotFound", "NVMLError_NotSupported"]
__all__ += [name for name in dir() if name.startswith("nvml")]
