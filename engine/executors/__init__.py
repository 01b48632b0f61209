"""Where a step runs: on this worker's back end, or partly in the other pool."""
