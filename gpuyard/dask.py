"""Exports `GpuyardCluster`, which runs a Dask cluster on gpuyard."""

from gpuyard.driver.engines.dask import GpuyardCluster

__all__ = ["GpuyardCluster"]
