"""KV from card to card within one machine, through CUDA IPC. It has never run on a card.

It is a transport like those of bridge/kv/, whose buffers lie in GPU memory. They come from
cudaMalloc, since torch's allocator would keep a buffer for ever once its reader was killed.
"""

import ctypes
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ...bridge.kv.base import OutOfReach, Pull, TransportError
from ...kvcache.device import DeviceBytes, DeviceCache, SideStream
from ...kvcache.layout import Cache, Region

log = logging.getLogger(__name__)

_HANDLE_BYTES = 64
_MOST_UNSTORED = 8  # Chunks that wait on the card for a step to end, of the memory left spare.
_NO_MEMORY = "the card has no memory to spare"
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")  # A machine's containers all see the same.


class CudaIpc:
    name, was_named = "cuda-ipc", False  # A peer on a CPU declines it, as expected.
    # Each end waits twice for its card for a chunk, and that takes longer than copying this much.
    slot_bytes = 16 << 20

    def __init__(self, device: str) -> None:
        try:
            self._cuda: Any = import_module("cuda.bindings.runtime")
            self._machine = _BOOT_ID.read_bytes()
        except (ImportError, OSError) as error:
            raise TransportError(str(error)) from None
        self._side = SideStream(torch.device(device))
        # Buffers are used again and never freed, since a frozen peer may still have one mapped.
        self._spare: list[int] = []

    def stage(self, contents: NDArray[np.uint8]) -> "_Staging":
        address = self._spare.pop() if self._spare else self._call("cudaMalloc", contents.size)
        try:
            self._copy(address, contents.ctypes.data, contents.size)
            handle = self._call("cudaIpcGetMemHandle", address)
        except TransportError:
            self._spare.append(address)
            raise
        return _Staging(
            _Buffer(self._copy, range(address, address + contents.size)),
            self._machine + ctypes.string_at(handle.getPtr(), _HANDLE_BYTES),
            lambda: self._spare.append(address),
        )

    def attach(self, handle: bytes, size: int) -> "_Reader":
        if handle[:-_HANDLE_BYTES] != self._machine:
            raise OutOfReach("the two are on different machines")
        theirs = self._cuda.cudaIpcMemHandle_t()
        ctypes.memmove(theirs.getPtr(), handle[-_HANDLE_BYTES:], _HANDLE_BYTES)
        flags = self._cuda.cudaIpcMemLazyEnablePeerAccess
        try:
            address = self._call("cudaIpcOpenMemHandle", theirs, flags)
        except TransportError as error:  # As between containers, or cards with no peer access.
            raise OutOfReach(str(error)) from None

        def close() -> None:
            try:
                self._call("cudaIpcCloseMemHandle", address)
            except TransportError as error:
                log.warning("A peer's KV buffer stays mapped: %s.", error)

        return _Reader(lambda start, end: partial(self._read, address + start, end - start), close)

    def _read(self, address: int, size: int) -> DeviceBytes | None:
        if self._side.lent >= _MOST_UNSTORED:
            return None
        try:
            with self._side.current():
                data = torch.empty(size, dtype=torch.uint8, device=self._side.device)
        except torch.OutOfMemoryError:
            raise TransportError(_NO_MEMORY) from None
        self._copy(data.data_ptr(), address, size)
        return DeviceBytes(data, self._side)

    def _copy(self, destination: int, source: int, size: int) -> None:
        """It has ended on return, and has overtaken the steps."""
        kind, stream = self._cuda.cudaMemcpyKind.cudaMemcpyDefault, self._side.handle
        self._call("cudaMemcpyAsync", destination, source, size, kind, stream)
        self._call("cudaStreamSynchronize", stream)

    def _call(self, function: str, *arguments: object) -> Any:
        with self._side.current():
            status, *result = getattr(self._cuda, function)(*arguments)
        if status:
            raise TransportError(f"{function} gave {status.name}")
        return result[0] if result else None


@dataclass(frozen=True)
class _Buffer:
    copy: Callable[[int, int, int], None]
    addresses: range

    def __len__(self) -> int:
        return len(self.addresses)

    def __getitem__(self, part: slice) -> "_Buffer":
        return replace(self, addresses=self.addresses[part])

    def fill(self, cache: Cache, blocks: Sequence[int], region: Region) -> DeviceBytes:
        assert isinstance(cache, DeviceCache), "only a worker on one card has this transport"
        try:
            data = cache.gather(blocks, region)
        except torch.OutOfMemoryError:
            raise TransportError(_NO_MEMORY) from None
        self.copy(self.addresses.start, data.tensor.data_ptr(), data.nbytes)
        return data


@dataclass(frozen=True)
class _Staging:
    memory: _Buffer
    handle: bytes
    close: Callable[[], None]


@dataclass(frozen=True)
class _Reader:
    pull: Callable[[int, int], Pull]
    close: Callable[[], None]
