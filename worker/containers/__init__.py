"""Runs containers: it turns the master's launch into an order for a keeper, and reports the end.

This package may import `devices`, `keeper` and `files`.
"""
