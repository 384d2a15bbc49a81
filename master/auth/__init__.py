"""Decides who may do what: it checks each sender's token, role and ownership.

Within the master, this package may import only `core`.
"""
