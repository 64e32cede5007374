"""What scripts take from `nvtabular.utils`, `merlin.core.utils`, `merlin.core.compat` and `merlin.core.dispatch`."""

from typing import Any

from gpu_etl.clusters import cluster as clusters
from gpu_etl.clusters.cluster import Cluster
from gpu_etl.clusters.options import ClusterOptions
from gpu_etl.core.errors import ClusterError, WorkflowError
from gpu_etl.engines.gpu import hardware

__all__ = ["Distributed", "Serial", "device_mem_size", "get_lib", "get_rmm_size", "pynvml_mem_size", "set_dask_client"]

_adopted: list[Cluster] = []


def device_mem_size(kind: str = "total", cpu: bool = False) -> int:
    """Give the memory of the first GPU, in bytes, or of the host where there is none."""
    return hardware.device_mem_size(kind, cpu or not hardware.read_hardware().cards)


def pynvml_mem_size(kind: str = "total", index: int = 0) -> int:
    """Give the memory of this GPU, in bytes, or of the host where there is none."""
    return hardware.pynvml_mem_size(kind, index) if hardware.read_hardware().cards else device_mem_size(kind)


def get_rmm_size(size: float) -> int:
    """Round a size down to a multiple of 256 bytes, as RMM's pools need."""
    return int(size) // 256 * 256


def get_lib() -> Any:
    """Give pandas, which is what functions and results see on either engine."""
    import pandas

    return pandas


def set_dask_client(
    client: Any = "auto", new_cluster: str | None = None, force_new: bool = False, **options: Any
) -> Any:
    """Run on this client from now on; with None, in this process; with "auto", on Dask's current client."""
    while _adopted:
        _adopted.pop().close()
    if new_cluster:
        _adopted.append(Distributed(None, new_cluster, force_new, **options))
    elif client is None:
        _adopted.append(Serial())
    elif client != "auto" and client is not clusters.current_client():
        _adopted.append(clusters.adopt(client))
    return clusters.current_client()


def Distributed(
    client: Any = None, cluster_type: str | None = None, force_new: bool = False, **options: Any
) -> Cluster:
    """Run on the given or current client, or else on local processes. `options` are `ge.cluster`'s, or `n_workers`."""
    if cluster_type not in (None, "cpu", "cuda"):
        raise WorkflowError(f"cluster_type is {cluster_type!r}, and must be 'cpu' or 'cuda'.")
    if not client and not force_new:
        client = clusters.current_client()
    if client:
        if not hasattr(client, "scheduler_info"):
            raise ClusterError(f"{client!r:.80} is not a Dask client.")
        return clusters.adopt(client)
    engine = {"cpu": "cpu", "cuda": "gpu", None: None}[cluster_type]
    our_names = {"n_workers": "workers", "CUDA_VISIBLE_DEVICES": "devices"}
    renamed = {our_names.get(name, name): value for name, value in options.items()}
    return clusters.cluster(**{"engine": engine, "processes": True, **renamed})


def Serial() -> Cluster:
    """Run in this process, whatever client is current."""
    return clusters.start(ClusterOptions(processes=False), None)
