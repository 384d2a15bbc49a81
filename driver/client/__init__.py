"""The Python API: it connects to a master, submits applications and follows them.

This package may import `submission`, `host` and the driver's own files.
"""
