"""Running a request's chunks on Dask workers."""
