"""Manages the worker's disk: its work folder, shipped files, logs and clean-up.

This package imports nothing else from the worker.
"""
