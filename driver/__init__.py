"""The code on the user's side: the Python API, and the programs that run inside containers.

The files at this level run inside containers. This package may import `gpuyard.wire` and
`gpuyard.model`.
"""
