"""The worker daemon, which runs on each machine, and the small programs that it starts.

This package may import `gpuyard.driver`, `gpuyard.wire` and `gpuyard.model`.
"""
