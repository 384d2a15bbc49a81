"""Decides what starts where, including backfill and preemption, and explains each wait.

This package may import everything in the core except `events`.
"""
