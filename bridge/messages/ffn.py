"""Feed-forward layers, between a prefill worker and an FFN worker.

activations.py has the frames.
"""

from typing import Annotated

from msgspec import Meta

from .base import Count, Message, Positive, Seconds


class FfnRequest(Message, frozen=True):
    ticket: int
    layer: Count
    groups: Annotated[list[tuple[Count, Positive]], Meta(min_length=1)]  # Each expert's rows.
    checksum: int
    data: memoryview


class FfnReply(Message, frozen=True):
    ticket: int
    seconds: Seconds  # Computing.
    waited: Seconds
    checksum: int
    data: memoryview
