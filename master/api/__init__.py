"""Handles the messages that clients and workers send to the master.

This package may import `views`, `auth`, `storage` and `core`.
"""
