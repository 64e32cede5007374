"""Workflows and clusters in a program that has several threads."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest

import gpu_etl as ge
from gpu_etl import ops
from gpu_etl.clusters import cluster as clusters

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
