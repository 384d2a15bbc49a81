"""Fetches a job's output folder from the master, for `get` and for a job's next attempt.

This package may import `host` and the driver's own files.
"""
