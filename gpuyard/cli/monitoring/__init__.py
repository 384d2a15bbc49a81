"""The commands that show and control applications, such as `apps`, `why`, `logs` and `kill`.

Within `cli`, this package may import only the shared files at the top level.
"""
