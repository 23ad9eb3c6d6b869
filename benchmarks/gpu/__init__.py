"""The GPU's benchmarks: speed beside the peers, tile tuning, and counts from compiling without a GPU."""
