"""Workflows and clusters in a program that has several threads."""

import ast
import copy
import gc
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pytest

import gpu_etl as ge
from gpu_etl import ops
from gpu_etl.clusters import cluster as clusters
from gpu_etl.engines import host_engine
from gpu_etl.engines.formulas.syntax import columns_in
from gpu_etl.engines.keyed import groups
from gpu_etl.execution import sharing
from gpu_etl.execution.signals import Channel
from gpu_etl.nvtabular.schema_files import read_schema
from gpu_etl.sources.frame_source import FrameSource
from gpu_etl.sources.read_options import ReadOptions
from gpu_etl.storage.arrays import read_array
from gpu_etl.storage.location import Location

GRAPH = ["k"] >> ops.Categorify()


@pytest.mark.parametrize("first", [[], ["first"]])
def test_updates_from_several_threads_all_count(first):
    workflow, together = copy.deepcopy(ge.Workflow(GRAPH)), threading.Barrier(4)
    if first:
        workflow.fit(pa.table({"k": first}))

    def update(key):
        together.wait()
        workflow.partial_fit(pa.table({"k": [key]}))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(update, "abcd"))
    assert sorted(workflow.vocabulary("k")["value"]) == [*"abcd", *first]


def test_a_with_block_keeps_its_cluster_to_its_own_thread(scheduler):
    has_begun, is_closed = threading.Event(), threading.Event()

    def wait_for_the_close(column):
        has_begun.set()
        is_closed.wait(60)
        return column

    def fit():
        assert clusters.current().client is None
        return ge.Workflow(["k"] >> ops.LambdaOp(wait_for_the_close) >> ops.Categorify()).fit(pa.table({"k": [5]}))

    with ThreadPoolExecutor(1) as pool:
        with ge.cluster(scheduler=scheduler) as own:
            fitting = pool.submit(fit)
            has_begun.wait(20)
            assert clusters.current() is own
        is_closed.set()
        assert fitting.result().transform_row({"k": 5}) == {"k": 3}


def test_only_the_main_threads_cluster_with_no_block_serves_other_threads():
    with ThreadPoolExecutor(1) as pool:
        shared = ge.cluster(workers=1)
        try:
            assert pool.submit(clusters.current).result() is shared
            theirs = pool.submit(ge.cluster, workers=2).result()
            assert (pool.submit(clusters.current).result(), clusters.current()) == (theirs, shared)
            theirs.close()
        finally:
            shared.close()


def test_a_thread_never_takes_a_column_that_another_is_sampling_for_empty():
    seen_meanwhile = []
    own_thread = threading.current_thread()

    class Overtaken(FrameSource):
        def sample(self):
            if threading.current_thread() is own_thread:
                seen_meanwhile.append(pool.submit(self.first_numbers, "n").result())
            return super().sample()

    with ThreadPoolExecutor(1) as pool:
        assert Overtaken(pa.table({"n": [4, 5]}), ReadOptions()).first_numbers("n") == [4, 5]
    assert seen_meanwhile == [[4, 5]]


def test_a_worker_may_forget_one_graph_while_a_task_unpacks_another():
    class Ending(Channel):
        @property
        def running(self):
            pool.submit(sharing.forget, self).result()  # as a worker's event loop does, at any time
            return 0

    next_graph = Channel()
    with ThreadPoolExecutor(1) as pool:
        assert sharing.Shared("old", Ending(), None).value() == "old"
        assert sharing.Shared("new", next_graph, None).value() == "new"
    sharing.forget(next_graph)


@contextmanager
def interrupting_each_parse(interruption):
    """Have garbage collections come in the middle of this thread's parsing, and call `interruption` there."""
    own_thread = threading.current_thread()

    def on_collection(phase, details):
        if threading.current_thread() is own_thread and sys._getframe(1).f_code is ast.parse.__code__:
            interruption()

    thresholds = gc.get_threshold()
    gc.set_threshold(1, 10**6, 10**6)  # of the youngest objects alone, which is quick
    gc.callbacks.append(on_collection)
    try:
        yield
    finally:
        gc.callbacks.remove(on_collection)
        gc.set_threshold(*thresholds)


def through_an_expression(number):
    [name] = columns_in(f"(threaded_{number} + 1) * 2 > 3")
    return int(name.removeprefix("threaded_"))


def through_an_array_header(number):
    np.save(f"{number}.npy", np.zeros((number, 2)))
    with read_array(Location.of(f"{number}.npy")) as (array, _):
        return array.shape[0]


def through_a_schema_file(number):
    with open(f"{number}.pbtxt", "w") as file:
        file.write(f'feature {{ name: "{number}" }}')
    [name] = read_schema(Location.of(f"{number}.pbtxt")).column_names
    return int(name)


NEW_NUMBERS = itertools.count(1)  # since a parsed expression is cached


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="collections no longer come in the middle of a parse")
@pytest.mark.parametrize("read_back", [through_an_expression, through_an_array_header, through_a_schema_file])
def test_a_parse_survives_another_threads_in_the_middle_of_it(here, read_back):
    others = {}

    def let_another_thread_parse():
        other_number = next(NEW_NUMBERS)
        others[other_number] = pool.submit(through_an_expression, other_number)
        wait([others[other_number]], timeout=0.01)

    number = next(NEW_NUMBERS)
    with ThreadPoolExecutor(1) as pool, interrupting_each_parse(let_another_thread_parse):
        assert read_back(number) == number
    assert others
    assert [other.result() for other in others.values()] == list(others)


def test_threads_sort_their_own_groups_at_the_same_time(monkeypatch):
    all_groups = [groups.Groups(host_engine(), pa.array([1, 1]), [pa.array([1, 2])]) for _ in range(2)]
    together, sort = threading.Barrier(2), groups.order_with_nulls_last

    def sort_once_both_have_begun(*arguments, **options):
        together.wait(20)
        return sort(*arguments, **options)

    monkeypatch.setattr(groups, "order_with_nulls_last", sort_once_both_have_begun)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda own: own.falling_order.tolist(), all_groups)) == [[1, 0], [1, 0]]
    assert all_groups[0].falling_order.tolist() == [1, 0]  # it is kept, so this waits for no one
