"""Running episodes on a Dask cluster. runner.py is the job's side, and node.py is the Dask worker's side."""
