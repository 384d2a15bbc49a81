"""Finds this machine's devices, and checks their health.

This package may import `keeper` and `files`.
"""
