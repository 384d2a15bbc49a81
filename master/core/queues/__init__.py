"""Admits applications, and orders the waiting work by queue, priority and fair share.

This package may import `resources` and the core's own files.
"""
