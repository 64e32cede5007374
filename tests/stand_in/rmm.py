"""RMM, with a pool of 6 GB and 2 GB free beside it."""

__all__ = ["mr"]


class mr:
    class PoolMemoryResource:
        def pool_size(self):
            return 6 * 10**9

    def get_current_device_resource():
        return mr.PoolMemoryResource()

    def available_device_memory():
        return 2 * 10**9, 16 * 10**9
