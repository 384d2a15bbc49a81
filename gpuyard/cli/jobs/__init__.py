"""The commands that start or enter a job, such as `run`, `submit`, `service` and `exec`.

Within `cli`, this package may import `monitoring` and the shared files at the top level.
"""
