"""Discovery scripts in Spark's format. gpuyard takes them by short name, and Spark by path.

Each is one file that needs only Python 3's standard library, so it can be copied to any machine.
Besides Spark's `name` and `addresses`, each prints `devices`, which Spark ignores. See
docs/devices.md.
"""
