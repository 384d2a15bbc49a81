"""Turns a user's options and files into the spec that is submitted to the master.

This package may import `host` and the driver's own files.
"""
