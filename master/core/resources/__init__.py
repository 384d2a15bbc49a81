"""Tracks what each worker has free, and works out whether a container fits there.

Within the core, this package may import only `records`, `config` and `timers`.
"""
