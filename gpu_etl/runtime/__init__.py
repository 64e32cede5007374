"""Running plans on Dask: clusters, task graphs, the exchange and progress."""
