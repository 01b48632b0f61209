"""Tool calls: each family's format, their arguments, and their place in a conversation."""
