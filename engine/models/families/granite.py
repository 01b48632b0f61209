"""Granite 3: Llama, with the multipliers of checkpoint/families/granite.py."""

from .llama import build

__all__ = ["build"]
