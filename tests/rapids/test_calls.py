"""Our calls against the real libraries. Under `make test-rapids`, the stand-in binds every call as it is made."""

import inspect
from pathlib import Path

import pytest
from distributed import LocalCluster

from gpu_etl.clusters import local_workers
from gpu_etl.clusters.options import ClusterOptions
from gpu_etl.engines.gpu.hardware import Card
from tests.stand_in import binding
from tests.stand_in.unbound import UNBOUND


def exists(name):
    try:
        binding.resolve(name)
    except AttributeError:
        return False
    return True


def test_all_that_the_stand_in_has_exists():
    assert len(binding.imitated) > 100
    assert sorted(name for name in binding.imitated if not exists(name)) == []


@pytest.mark.parametrize(
    ("name", "positional", "keyword"),
    [
        ("cudf.DataFrame.from_pylibcudf", 1, "metadata"),
        ("cudf.Series.memory_usage", 1, "index"),
        ("cupy.arange", 1, "dtype"),
        ("pylibcudf.transform.bools_to_mask", 1, "stream"),
        ("pylibcudf.io.TableWithMetadata.column_names", 1, "include_children"),
        ("rmm.mr.PoolMemoryResource.__init__", 2, "initial_pool_size"),
        ("dask_cuda.LocalCUDACluster", 0, "rmm_pool_size"),
    ],
)
def test_a_misspelt_keyword_fails(name, positional, keyword):
    binding.bind(name, positional, (keyword,))
    with pytest.raises(binding.WrongCall):
        binding.bind(name, positional, (keyword[:-1],))


def test_the_calls_with_no_signature_are_listed_in_the_docs():
    page = (Path(__file__).parents[2] / "docs/gpu.md").read_text()
    assert [
        name for name in UNBOUND if binding.real_signature(name) or f"`{name.removesuffix('.__init__')}`" not in page
    ] == []


def test_the_cluster_is_given_only_named_arguments():
    from dask_cuda import LocalCUDACluster

    named = {name for kind in (LocalCUDACluster, LocalCluster) for name in inspect.signature(kind).parameters}
    given = local_workers.cuda_arguments(ClusterOptions(), [Card(0, "GPU-0", "", (8, 0), 10**10, 10**10)])
    assert given.keys() - named == set()
