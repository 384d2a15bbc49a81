"""Builds the answers to queries, such as an application's status. It changes nothing.

This package may import `auth`, `storage` and `core`.
"""
