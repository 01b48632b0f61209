"""A worker's ends of KV transfers: handovers, and fetches from another's cache."""
