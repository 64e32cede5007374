"""Starting, joining and checking Dask, and the memory policy."""
