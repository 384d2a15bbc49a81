"""The commands that operate a cluster, such as `master`, `worker`, `token` and `drain`.

Within `cli`, this package may import only the shared files at the top level.
"""
