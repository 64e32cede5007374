"""A strict stand-in for a GPU and its libraries, on which the real GPU engine code runs. It is not a GPU run.

It has only what the engine uses, and is as awkward as the real libraries may be: fresh memory holds rubbish, ties are
sorted backwards, readers keep NaN, and implicit host access raises.
"""

import importlib
import os
import pkgutil
import sys
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from unittest import mock

import numba

import gpu_etl.engines.gpu as package
from gpu_etl.engines.gpu import hardware, survey, trial
from tests.stand_in import cuda, cudf, cupy, nvml, pylibcudf, rmm
from tests.stand_in.binding import imitating
from tests.stand_in.device import device

IMITATED = {"cudf": cudf, "cupy": cupy, "pylibcudf": pylibcudf, "rmm": rmm, "pynvml": nvml}
LIBRARIES = {name: imitating(name, module) for name, module in IMITATED.items()}
WITHOUT_CUDF = {
    "cupy-cuda12x": "14.1.1",
    "dask-cuda": "26.10.0",
    "numba-cuda": "0.30.4",
    "numpy": "2.4.6",
    "rmm-cu12": "26.10.0",
}
RAPIDS = WITHOUT_CUDF | {"cudf-cu12": "26.10.0"}
_LIGHT = {"hardware", "survey", "trial"}  # they import no GPU library


@cache  # each test on the stand-in asks this of every imported module
def _needs_gpu(name):
    return name.startswith(f"{package.__name__}.") and name.split(".")[3] not in _LIGHT


@contextmanager
def _engine_modules(modules):
    """Put these in the place of the modules that import GPU libraries."""

    def swap(new):
        old = {name: sys.modules.pop(name) for name in filter(_needs_gpu, list(sys.modules))}
        for name in old:
            vars(package).pop(name.split(".")[3], None)
        sys.modules.update(new)
        vars(package).update({name.split(".")[3]: new[name] for name in new if name.count(".") == 3})
        return old

    real = swap(modules)
    try:
        yield
    finally:
        swap(real)


@contextmanager
def _libraries(libraries):
    real = {name: sys.modules.get(name) for name in libraries}
    sys.modules.update(libraries)
    try:
        yield
    finally:
        for name, module in real.items():
            sys.modules.pop(name)
            sys.modules.update({name: module} if module else {})


@cache
def engine_modules():
    """The engine's own modules, imported over the stand-in."""
    libraries = {name: LIBRARIES[name] for name in ("cudf", "cupy", "pylibcudf", "rmm")}
    libraries["rmm.allocators"] = LIBRARIES["rmm"].allocators
    libraries["rmm.allocators.cupy"] = LIBRARIES["rmm"].allocators.cupy
    numba_cuda = mock.patch.object(numba, "cuda", cuda.module(), create=True)
    with _engine_modules({}), _libraries(libraries), numba_cuda:
        names = [m.name for m in pkgutil.walk_packages(package.__path__, f"{package.__name__}.") if _needs_gpu(m.name)]
        return {name: importlib.import_module(name) for name in names}


@contextmanager
def machine(*cards, driver="580.65.06", cuda_version=13000, packages=RAPIDS):
    """A machine that NVML sees these cards in, and that seems to have these packages: by default, RAPIDS."""

    def is_importable(module):
        return any(name.replace("-", "_").startswith(module) for name in packages)

    with (
        mock.patch.object(hardware, "pynvml", LIBRARIES["pynvml"]),
        mock.patch.object(nvml, "_machine", SimpleNamespace(cards=cards, driver=driver, cuda=cuda_version)),
        mock.patch.object(survey, "installed_packages", lambda: packages),
        mock.patch.object(survey, "is_importable", is_importable),
        mock.patch.object(trial, "_outcome", None),
        mock.patch.dict(os.environ),
    ):
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        yield


@contextmanager
def installed(packages=RAPIDS, card=None):
    """Inside, this process has one card, and the GPU engine runs on the stand-in."""
    with _engine_modules(engine_modules()), machine(card or nvml.card(), packages=packages):
        device.reset()
        yield device
        device.reset()


@contextmanager
def cudf_imported():
    """Inside, the stand-in's frames count as cuDF's, and Dask can hold them."""
    cudf.register_with_dask()
    with _libraries({"cudf": LIBRARIES["cudf"]}):
        yield


def dask_setup(worker):
    """As a preload, it gives a worker process the stand-in."""
    worker.stand_in = installed()
    worker.stand_in.__enter__()
