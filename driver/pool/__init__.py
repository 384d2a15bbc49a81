"""Implements `Context`, which sends Python functions to a pool of executors.

This package may import `client`, `submission`, `host` and the driver's own files.
"""
