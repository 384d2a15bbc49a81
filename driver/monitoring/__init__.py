"""Prepares the cluster's state for display, in `gpuyard top` and on the status page.

This package may import `client`, `submission`, `host` and the driver's own files.
"""
