"""Makes all of the master's decisions. The core has no socket, clock or database.

The caller sets the time on a `Cluster`, and calls a function in `events` for each thing that has
happened. The writes and messages that must follow collect in `cluster.effects`. After a batch of
events, the caller runs `timeouts.advance` and `scheduler.schedule`, saves the effects in one
transaction, and only then sends anything. A function that refuses an event raises `GpuyardError`
before it changes anything.

The files at this level hold the shared data. The core may import only `gpuyard.model`.
"""
