"""Discovery scripts in Spark's format, usable by short name here and by path under Spark.

Each is one file that needs only Python 3's standard library, so it can be copied to any machine.
Beside Spark's `name` and `addresses`, each prints `devices`, which Spark ignores: see
docs/devices.md.
"""
