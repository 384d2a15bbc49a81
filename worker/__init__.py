"""The worker: it finds devices, offers them to the master, and has keepers run containers."""
