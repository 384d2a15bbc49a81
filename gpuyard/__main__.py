"""Runs the command line for `python -m gpuyard`."""

from .cli import main

main()
