"""The master process. `server` opens the sockets, and `leader` runs the main loop.

This package may import `gpuyard.driver`, `gpuyard.wire` and `gpuyard.model`.
"""
