"""Measuring a deployment."""
