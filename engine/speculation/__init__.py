"""Speculative decoding: proposers, the draft model, and the protocol between it and a verifier."""
