"""Typed messages, and the links that carry them."""
