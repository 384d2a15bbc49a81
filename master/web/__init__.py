"""HTTP: a process of its own, and an ordinary client of the master with each caller's token."""
