"""Draws for the terminal. The files at this level print the tables of the commands.

This package may import `gpuyard.driver`, `gpuyard.wire` and `gpuyard.model`.
"""
