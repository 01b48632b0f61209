"""What stops a command. A request that fails during a benchmark is a result, not an error."""


class BenchError(Exception):
    """The message is one line that says what to change."""


class ServerError(Exception):
    """The message is one line that names the cause."""
