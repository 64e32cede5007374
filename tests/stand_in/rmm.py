"""RMM, with a wrapped pool of 6 GB and 2 GB free beside it."""

__all__ = ["mr"]


class mr:
    class UpstreamResourceAdaptor:
        def get_upstream(self):
            return mr.PoolMemoryResource()

    class PoolMemoryResource(UpstreamResourceAdaptor):
        def pool_size(self):
            return 6 * 10**9

    def get_current_device_resource():
        return mr.UpstreamResourceAdaptor()

    def available_device_memory():
        return 2 * 10**9, 16 * 10**9
