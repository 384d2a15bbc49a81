"""Starts and stops containers, and decides what a container's end means for its application.

This package may import `queues`, `resources` and the core's own files.
"""
