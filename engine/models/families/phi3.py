"""Phi-3 and Phi-4: Llama, with the RoPE that checkpoint/families/phi3.py gives it."""

from .llama import build

__all__ = ["build"]
