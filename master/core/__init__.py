"""Every decision that the master makes, with no socket, clock or database in reach.

An event is a call to a plain function in `apps` or `workers`, on a `Cluster` whose time the
caller has set. What must follow, on disk and on the wire, collects in `cluster.effects`. After a
batch of events the caller runs `clock.advance` and `scheduler.schedule`, saves the effects in one
transaction, and only then sends anything.

A function that refuses an event raises `GpuyardError` before it has changed anything.
"""
