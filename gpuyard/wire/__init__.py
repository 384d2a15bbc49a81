"""Connects gpuyard's processes: addresses, tokens, encrypted sockets and the event loop.

This package may import only `gpuyard.model`.
"""
