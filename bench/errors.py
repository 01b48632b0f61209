"""What stops a benchmark. A request that fails during one is a result, not an error."""


class BenchError(Exception):
    """The message is one line that says what to change."""
