"""What the workers of both pools share: joining, stepping, and moving KV."""
