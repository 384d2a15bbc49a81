"""Serves HTTP: the status page, the metrics, and Spark's and YARN's REST interfaces.

The web server is a separate process, and an ordinary client of the master. This package may import
`auth`, and the packages that the master as a whole may import.
"""
