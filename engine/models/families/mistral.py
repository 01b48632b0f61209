"""Mistral: Llama, with the sliding windows that its config states."""

from .llama import build

__all__ = ["build"]
