"""The data that every part shares: specs, states, settings, units and errors.

This package imports nothing else from gpuyard.
"""
