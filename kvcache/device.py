"""A worker's KV as a torch tensor, on any device. It comes and goes through host memory."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .host import LocalSlots
from .layout import LEAST_PEAK, KvFormat, Region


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
        slots, width = blocks * block_tokens, kv_format.head_bytes // held.itemsize
        shape = 2, kv_format.layers, slots, kv_format.heads, width
        self.kv = torch.zeros(shape, dtype=held, device=device)  # Keys, then values.
        on_gpu = device.type == "cuda" and torch.cuda.is_available()
        self._side = torch.cuda.Stream(device) if on_gpu else None

    def encoded(self, heads: Tensor) -> Tensor:
        """Keys or values, [...][dim], as the cache holds them."""
        if self.format.dtype != "int8":
            return heads.to(self.kv.dtype)
        heads = heads.float()
        scales = heads.abs().amax(-1, keepdim=True).clamp(min=LEAST_PEAK) / 127
        return torch.cat([(heads / scales).round().to(torch.int8), scales.view(torch.int8)], -1)

    def decoded(self, held: Tensor) -> Tensor:
        if self.format.dtype != "int8":
            return held
        return (held[..., :-4] * held.view(torch.float32)[..., -1:]).to(self.like)

    def copy(self, source: int, destination: int) -> None:
        self._block(destination).copy_(self._block(source))
        self._wrote()

    def read(self, blocks: Sequence[int], region: Region, portable: NDArray[Any]) -> None:
        held = self._layers_and_heads(region)
        data = self._to_host(lambda: held[:, :, :, self._slots(blocks, region.tokens)])
        portable[...] = self.format.view(region, data)

    def write(self, blocks: Sequence[int], region: Region, portable: NDArray[Any]) -> None:
        arrived = self._to_device(portable, self.kv.dtype).view(*portable.shape[:-1], -1)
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
        return self.kv[:, :, block * self.block_tokens : (block + 1) * self.block_tokens]

    def _layers_and_heads(self, region: Region) -> Tensor:
        """A view in the portable order, with every slot."""
        layers, heads = (slice(span.start, span.stop) for span in (region.layers, region.heads))
        return self.kv[:, layers, :, heads].transpose(2, 3)

    def _slots(self, blocks: Sequence[int], tokens: range) -> Tensor:
        places, within = np.divmod(np.arange(tokens.start, tokens.stop), self.block_tokens)
        slots = np.asarray(blocks, np.int64)[places] * self.block_tokens + within
        return self._to_device(slots, torch.int64)

    def _to_host(self, select: Callable[[], Tensor]) -> NDArray[np.uint8]:
        def gathered() -> Tensor:
            return select().contiguous().flatten().view(torch.uint8)

        if self._side is None:
            return gathered().cpu().numpy()
        # Leaving a stream would otherwise make a context on GPU 0.
        with torch.cuda.device(self.kv.device), torch.cuda.stream(self._side):
            data = gathered()
            pinned = torch.empty(data.shape, dtype=torch.uint8, pin_memory=True)
            pinned.copy_(data, non_blocking=True)
        self._side.synchronize()
        return pinned.numpy()

    def _to_device(self, array: NDArray[Any], dtype: torch.dtype) -> Tensor:
        # torch keeps pinned memory from reuse until the copy out of it has run.
        staged = torch.empty(array.nbytes, dtype=torch.uint8, pin_memory=self._side is not None)
        staged.numpy()[:] = array.reshape(-1).view(np.uint8)
        return staged.to(self.kv.device, non_blocking=self._side is not None).view(dtype)

    def _wrote(self) -> None:
        if self._side is not None:
            self._side.wait_stream(torch.cuda.default_stream(self.kv.device))
