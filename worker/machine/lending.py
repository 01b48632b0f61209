"""Lending idle cores between workers that were started apart, such as two containers of one host.

The workers meet in a folder, where the Nth prefill worker pairs with the Nth decode worker. A lock
holds each one's place, and passes to a replacement when it dies. The pair maps one file, with a
byte for each thread that either could have. A worker clears the bytes of the threads that it has
while it idles, and the other's extra threads work only under cleared bytes. So the two start in
any order, and never use more cores than they were given together.
"""

import fcntl
import os
from itertools import count
from pathlib import Path

from msgspec.structs import replace

from ...bridge.messages.base import PoolName
from ..budget import BudgetError
from .host import Share

_MOST_THREADS = 1024
_SEATS_PER_THREAD = 3  # Work is cut finer for each seat, whether or not its core is ever lent.
_TAKEN = b"\1" * _MOST_THREADS


def paired(share: Share, pool: PoolName, folder: Path, usable_cores: int) -> Share:
    """`share`, with seats on the cores of its partner in the other pool."""
    ours, theirs = (0, _MOST_THREADS) if pool == "prefill" else (_MOST_THREADS, 0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        number = next(n for n in count() if _lock_for_life(folder / f"{pool}-{n}.lock"))
        busy_file = folder / f"busy-{number}"
        with open(os.open(busy_file, os.O_RDWR | os.O_CREAT, 0o600), "r+b", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if not file.read():
                file.write(2 * _TAKEN)
            os.pwrite(file.fileno(), _TAKEN, ours)  # Our forerunner may have had more threads.
    except OSError as error:
        message = f"cannot use {folder} ({error.strerror}); give --lend-folder another folder"
        raise BudgetError(message) from None
    own = min(len(share.own), _MOST_THREADS)
    spare = min(usable_cores - own, _SEATS_PER_THREAD * own, _MOST_THREADS)
    borrowed = [(-1, theirs + thread) for thread in range(spare)]
    return replace(share, index=ours, flag_count=own, borrowed=borrowed, busy_file=str(busy_file))


def _lock_for_life(path: Path) -> bool:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return False
    return True
