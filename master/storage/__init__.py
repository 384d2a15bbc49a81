"""Saves the master's state in SQLite or PostgreSQL, and elects the leader.

Within the master, this package may import only `core`.
"""
