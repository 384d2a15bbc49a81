"""Applies what has happened, such as a submission, a worker's report or a timeout.

This package may import everything else in the core.
"""
