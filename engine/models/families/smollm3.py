"""SmolLM3: Llama, without RoPE in the layers that its config names (NoPE)."""

from .llama import build

__all__ = ["build"]
