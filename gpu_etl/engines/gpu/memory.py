"""Device memory. It all comes from RMM, so that CuPy and cuDF share a worker's one pool."""

import cupy as cp
import rmm
from rmm.allocators.cupy import rmm_cupy_allocator


def allocate_from_rmm() -> None:
    """Make CuPy allocate from RMM, in a process that dask-cuda or cuDF has not already set up so."""
    cp.cuda.set_allocator(rmm_cupy_allocator)


def pool_bytes() -> int:
    """Give the present size of this process's RMM pool, or 0 if it has none."""
    resource = rmm.mr.get_current_device_resource()
    while isinstance(resource, rmm.mr.UpstreamResourceAdaptor):  # tracking and logging, for two, wrap the pool
        if isinstance(resource, rmm.mr.PoolMemoryResource):
            return resource.pool_size()
        resource = resource.get_upstream()
    return 0


def available_bytes() -> int:
    """Give what this process can allocate: its pool, and what is free beside it."""
    free, _ = rmm.mr.available_device_memory()
    return pool_bytes() + free
