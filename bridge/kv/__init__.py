"""The transports that carry KV between workers. ZeroMQ carries all else."""
