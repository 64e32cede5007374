import pytest

from gpu_etl.clusters.resources import Resources, shard_count
from gpu_etl.engines import host_engine
from gpu_etl.execution.tasks import OwnWork, TaskGraph

GB = 10**9


def test_tasks_start_in_the_order_given():
    started = []
    work = [OwnWork([number]) for number in range(120)]
    stage = TaskGraph(host_engine(), None, None, lambda context, number: started.append(number), (), work)
    stage.on_threads(1, print)
    assert started == list(range(120))


@pytest.mark.parametrize(("threads", "memory", "shards"), [(2, 24 * GB, 1), (16, 24 * GB, 16), (2, 3 * GB, 4)])
def test_a_table_is_sharded_for_memory_or_for_many_threads(threads, memory, shards):
    resources = Resources(threads, memory, threads * memory)
    assert shard_count(0.6 * GB, resources.shard_bytes(2 * GB), resources.unsharded_bytes(2 * GB)) == shards
