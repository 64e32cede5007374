"""RMM, with a wrapped pool of 6 GB and 2 GB free beside it."""

__all__ = ["allocators", "mr"]

POOL_BYTES = 6 * 10**9


class allocators:
    class cupy:
        def rmm_cupy_allocator(nbytes):
            raise NotImplementedError("the stand-in for CuPy allocates for itself")


class mr:
    class UpstreamResourceAdaptor:
        def get_upstream(self):
            return mr.PoolMemoryResource() if POOL_BYTES else object()

    class PoolMemoryResource(UpstreamResourceAdaptor):
        def pool_size(self):
            return POOL_BYTES

    def get_current_device_resource():
        return mr.UpstreamResourceAdaptor()

    def available_device_memory():
        return 2 * 10**9, 16 * 10**9
