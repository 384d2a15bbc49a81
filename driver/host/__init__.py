"""Wraps the operating system: processes, threads, folders and notices on stderr.

This package imports nothing else from the driver.
"""
