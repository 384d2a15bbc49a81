"""The keeper: a small process that supervises one container, and outlives the worker daemon.

A keeper is a subreaper, so no descendant can leave its process tree. When it has no children, every
process of the container is dead. Only then does it save and report the outcome.

The keeper's loop enforces the lease, so it never waits for a disk or for a user's path. A child or
a thread enters the job's folder, and a thread writes the logs and the outcome.

This package may import only the standard library, `environments`, `files.logs` and
`gpuyard.driver.host`. It imports them at its start, so reinstalling gpuyard cannot disturb a
running keeper.
"""
