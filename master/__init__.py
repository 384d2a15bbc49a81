"""The master: a deterministic core, a store, and the one loop that joins them to the network."""
