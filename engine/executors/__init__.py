"""Where a step runs: on this worker's device or its group of ranks, or partly on FFN workers."""
