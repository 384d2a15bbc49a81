"""`gpuyard top`, the full-screen view of a cluster, which is built on Textual.

This package may import `tables`, and the packages that `tui` as a whole may import.
"""
