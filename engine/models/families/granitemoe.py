"""Granite with experts: Mixtral, with Granite's multipliers."""

from .mixtral import build

__all__ = ["build"]
