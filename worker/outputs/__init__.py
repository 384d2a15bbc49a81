"""Sends a container's output folder to the master, and restores it for the job's next attempt.

Each transfer is a child process, which touches the job's files only with the job's own rights.
This package may import `files` and `accounts`.
"""
