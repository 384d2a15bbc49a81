"""Defines the protocol. A message's class name and field names can never change.

This package may import `codec` and `gpuyard.model`.
"""
