"""`gpuyard top`. Keys never wait for the network: threads fetch, and pages draw what has come."""
