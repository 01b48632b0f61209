"""A worker's KV as a torch tensor, on any device, and bytes of it that are on their way."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .host import LocalSlots
from .layout import LEAST_PEAK, Cache, KvFormat, Region


class SideStream:
    """Work on it overtakes the steps. A device with no streams works in order."""

    def __init__(self, device: torch.device) -> None:
        on_gpu = device.type == "cuda" and torch.cuda.is_available()
        self.device, self.stream = device, torch.cuda.Stream(device) if on_gpu else None
        self._lent: deque[torch.Event] = deque()

    @property
    def lent(self) -> int:
        """Its tensors that work behind the steps has yet to read."""
        while self._lent and self._lent[0].query():
            self._lent.popleft()
        return len(self._lent)

    def lend(self, tensor: Tensor) -> None:
        """Keep its memory from reuse until the work that is queued behind the steps has run."""
        if self.stream:
            tensor.record_stream(steps := torch.cuda.default_stream(self.device))
            self._lent.append(steps.record_event())

    @property
    def handle(self) -> int:
        return 0 if self.stream is None else self.stream.cuda_stream

    @contextmanager
    def current(self) -> Iterator[None]:
        if not self.stream:
            yield
            return
        # Leaving a stream would otherwise make a context on GPU 0.
        with torch.cuda.device(self.device), torch.cuda.stream(self.stream):
            yield


@dataclass(frozen=True)
class DeviceBytes:
    """As `portable.OnDevice`. The work that made them has ended."""

    tensor: Tensor
    side: SideStream  # They were allocated on it.

    @property
    def nbytes(self) -> int:
        return self.tensor.numel()

    def tobytes(self) -> bytes:
        with self.side.current():
            return self.tensor.cpu().numpy().tobytes()

    def sums(self) -> bytes:
        """Fletcher's, in 64 bits."""
        with self.side.current():
            running = self.tensor.view(torch.int32).cumsum(0, dtype=torch.int64)
            return torch.stack([running[-1], running.sum()]).cpu().numpy().tobytes()

    def converted(self, source: KvFormat, dtype: str) -> "DeviceBytes":
        """As `layout.converted`."""
        if source.dtype == dtype:
            return self
        with self.side.current():
            heads = self.tensor.view(-1, source.head_bytes).view(getattr(torch, source.dtype))
            floats = _from_int8(heads) if source.dtype == "int8" else heads.float()
            largest = torch.finfo(getattr(torch, dtype.replace("int8", "bfloat16"))).max
            floats = floats.clamp(-largest, largest)
            data = in_int8(floats) if dtype == "int8" else floats.to(getattr(torch, dtype))
        if self.side.stream:
            self.side.stream.synchronize()
        return DeviceBytes(_as_bytes(data), self.side)

    def store(self, cache: Cache, blocks: Sequence[int], region: Region) -> None:
        assert isinstance(cache, DeviceCache), "only a worker on one card is sent such bytes"
        cache.scatter(blocks, region, self.tensor)
        self.side.lend(self.tensor)


def in_int8(heads: Tensor) -> Tensor:
    """Each head's codes, and then the four bytes of its scale."""
    heads = heads.float()
    scales = heads.abs().amax(-1, keepdim=True).clamp(min=LEAST_PEAK) / 127
    return torch.cat([(heads / scales).round().to(torch.int8), scales.view(torch.int8)], -1)


def _from_int8(held: Tensor) -> Tensor:
    return held[..., :-4] * held.view(torch.float32)[..., -1:]


class DeviceCache:
    """On a GPU, writes queue behind the steps, and reads overtake them on a side stream."""

    def __init__(
        self,
        kv_format: KvFormat,
        blocks: int,
        block_tokens: int,
        device: torch.device,
        compute_dtype: str | None = None,
    ) -> None:
        """Only int8 KV needs a `compute_dtype`, since the model cannot compute in that."""
        self.format, self.block_tokens = kv_format, block_tokens
        self.compute_dtype, held = compute_dtype or kv_format.dtype, getattr(torch, kv_format.dtype)
        self.like = torch.empty(0, dtype=getattr(torch, self.compute_dtype), device=device)
        self._block_slots = kv_format.block_slots(block_tokens)
        slots, width = blocks * self._block_slots, kv_format.head_bytes // held.itemsize
        shape = 1 + kv_format.has_values, kv_format.layers, slots, kv_format.heads, width
        self.kv = torch.zeros(shape, dtype=held, device=device)  # Keys, then any values.
        self._side = SideStream(device)

    def encoded(self, heads: Tensor) -> Tensor:
        """Keys or values, [...][dim], as the cache holds them."""
        return in_int8(heads) if self.format.dtype == "int8" else heads.to(self.kv.dtype)

    def decoded(self, held: Tensor) -> Tensor:
        return _from_int8(held).to(self.like) if self.format.dtype == "int8" else held

    def copy(self, source: int, destination: int) -> None:
        self._block(destination).copy_(self._block(source))
        self._wrote()

    def read(self, blocks: Sequence[int], region: Region, portable: NDArray[Any]) -> None:
        data = self._to_host(lambda: self._selected(blocks, region))
        portable[...] = self.format.view(region, data)

    def write(self, blocks: Sequence[int], region: Region, portable: NDArray[Any]) -> None:
        self.scatter(blocks, region, self._to_device(portable, torch.uint8))

    def gather(self, blocks: Sequence[int], region: Region) -> DeviceBytes:
        """As `read`, but they stay on the device."""
        with self._side.current():
            data = _as_bytes(self._selected(blocks, region))
        if self._side.stream:
            self._side.stream.synchronize()
        return DeviceBytes(data, self._side)

    def scatter(self, blocks: Sequence[int], region: Region, data: Tensor) -> None:
        arrived = data.view(self.kv.dtype).view(*self.format.shape(region)[:-1], -1)
        self._layers_and_heads(region)[:, :, :, self._slots(blocks, region.tokens)] = arrived
        self._wrote()

    def save(self, block: int, data: NDArray[np.uint8]) -> None:
        data[:] = self._to_host(lambda: self._block(block))

    def restore(self, block: int, data: NDArray[np.uint8]) -> None:
        held = self._block(block)
        held.copy_(self._to_device(data, self.kv.dtype).view(held.shape))
        self._wrote()

    def host_slots(self, count: int) -> LocalSlots:
        return LocalSlots(self, count)

    def _block(self, block: int) -> Tensor:
        return self.kv[:, :, block * self._block_slots : (block + 1) * self._block_slots]

    def _layers_and_heads(self, region: Region) -> Tensor:
        """A view in the portable order, with every slot."""
        layers, heads = (slice(span.start, span.stop) for span in (region.layers, region.heads))
        width = self.format.shape(region)[-1] * self.format.storage.itemsize // self.kv.itemsize
        return self.kv[:, layers, :, heads, :width].transpose(2, 3)

    def _selected(self, blocks: Sequence[int], region: Region) -> Tensor:
        return self._layers_and_heads(region)[:, :, :, self._slots(blocks, region.tokens)]

    def _slots(self, blocks: Sequence[int], tokens: range) -> Tensor:
        return self._to_device(self.format.slots(blocks, tokens, self.block_tokens), torch.int64)

    def _to_host(self, select: Callable[[], Tensor]) -> NDArray[np.uint8]:
        if not (stream := self._side.stream):
            return _as_bytes(select()).cpu().numpy()
        with self._side.current():
            data = _as_bytes(select())
            pinned = torch.empty(data.shape, dtype=torch.uint8, pin_memory=True)
            pinned.copy_(data, non_blocking=True)
        stream.synchronize()
        return pinned.numpy()

    def _to_device(self, array: NDArray[Any], dtype: torch.dtype) -> Tensor:
        # torch keeps pinned memory from reuse until the copy out of it has run.
        on_gpu = self._side.stream is not None
        staged = torch.empty(array.nbytes, dtype=torch.uint8, pin_memory=on_gpu)
        staged.numpy()[:] = array.reshape(-1).view(np.uint8)
        return staged.to(self.kv.device, non_blocking=on_gpu).view(dtype)

    def _wrote(self) -> None:
        if stream := self._side.stream:
            stream.wait_stream(torch.cuda.default_stream(self.kv.device))


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().flatten().view(torch.uint8)
