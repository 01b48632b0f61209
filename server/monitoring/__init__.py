"""Metrics, status, traces and the status page."""
