"""`gpuyard simulate`: production traces, replayed through the real core and its defaults."""
