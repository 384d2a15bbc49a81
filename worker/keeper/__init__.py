"""The keeper: a small process that holds one container at a time, and outlives the worker daemon.

It is a subreaper, so no descendant can leave its tree, and "I have no children" proves that every
process of the container is dead. Only then does it write the outcome to disk and report it.

Its loop enforces leases and kills, so it never waits for a disk or for a user's path. A child or a
thread enters the folder and finds the program, and a thread writes the logs and the outcome.

A keeper imports everything at its start, and only from the standard library and a few small
modules, so that reinstalling the package cannot disturb a keeper that is running.
"""
