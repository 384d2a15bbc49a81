"""Spark, Ray and Dask on a cluster of their own, for the life of one application.

Each is an application master that uses only the public API. The user's program runs beside it, as
the engine's driver.
"""
