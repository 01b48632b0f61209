"""What stops start-up is told in one line, with no traceback."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

PREFIX = "twinpool: "


class StartError(Exception):
    """The message is one line that says what to change."""


@contextmanager
def one_line_failures(stream: TextIO | None = None) -> Iterator[None]:
    # Not at the top, where they would slow `twinpool --help` by most of a second.
    from ..bench.client import ServerError
    from ..bridge.links import LinkError
    from ..checkpoint.config import CheckpointError
    from ..server.trace import TraceError
    from ..worker.budget import BudgetError

    try:
        yield
    except (StartError, CheckpointError, BudgetError, LinkError, TraceError, ServerError) as error:
        print(PREFIX + " ".join(str(error).split()), file=stream or sys.stderr, flush=True)
        raise SystemExit(1) from None
