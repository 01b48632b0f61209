"""The router: HTTP, text in and out, placing requests, and their metrics."""
