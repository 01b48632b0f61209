"""The latency pool: a fixed memory budget, sequences that arrive with their KV, and drafting."""
