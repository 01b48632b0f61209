"""Typed messages, the links that carry them, membership and the draft protocol."""
