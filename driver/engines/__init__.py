"""Runs Spark, Ray and Dask on gpuyard. Each engine is an application master.

An engine uses only the public API, and the user's program runs beside it as its driver. This
package may import `client`, `submission`, `host` and the driver's own files.
"""
