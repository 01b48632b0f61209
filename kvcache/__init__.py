"""Paged blocks, and the portable layout in which KV moves between caches."""
