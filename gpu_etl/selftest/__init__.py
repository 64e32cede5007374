"""The conformance cases, shipped so that whoever has a GPU can run them."""

from gpu_etl.selftest.run import selftest

__all__ = ["selftest"]
