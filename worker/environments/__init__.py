"""Builds and enters a container's virtual environment and image.

This code runs in the keeper's child, after that child has taken the job's account and before it
becomes the job. A build is therefore killed, leased and adopted like any process of the job.

This package may import only the standard library, because the keeper imports it.
"""
