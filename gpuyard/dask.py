"""Dask on gpuyard: `from gpuyard.dask import GpuyardCluster`."""

from gpuyard.driver.engines.dask import GpuyardCluster

__all__ = ["GpuyardCluster"]
