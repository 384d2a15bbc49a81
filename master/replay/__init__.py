"""Replays production traces through the real scheduler, for `gpuyard simulate`.

Within the master, this package may import only `core`.
"""
