"""Run many measurements resumably, on local processes or Dask."""
