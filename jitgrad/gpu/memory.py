"""The memory of one tensor on the GPU, and copies to and from it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import cache, partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from jitgrad.gpu.checks import raise_failed_check
from jitgrad.gpu.driver import Driver, Receipt, driver, on_card
from jitgrad.runtime.lifetime import immortal
from jitgrad.runtime.pool import Pool
from jitgrad.runtime.storage import Storage, copy_converted

ALIGNMENT = 256
"""What the driver promises for an allocation."""
IDLE_SHARE = 4
"""At most one part in this many of the card's memory lies idle in the pool, which leaves other libraries room."""

INLINE_BYTES = 64 << 10
"""Up to this size the driver puts the data of a copy into the queue itself, and does not wait."""
_PINNED_BYTES = 4 << 20  # a hundred microseconds on the bus, which hides what queueing a copy costs
_PINNED_PIECES = 4


class Block:
    __slots__ = ("address", "idle_since", "receipt", "size")

    def __init__(self, size: int) -> None:
        self.address, self.receipt = _reserve(size)
        self.size, self.idle_since = size, 0


@on_card
def _reserve(card: Driver, size: int) -> tuple[int, Receipt]:
    if size > card.memory_bytes:
        raise MemoryError
    allocation = card.pycuda.mem_alloc(size)
    return int(allocation), card.hold(allocation)


class GpuBuffer(Storage):
    __slots__ = ()
    device = "cuda"

    @staticmethod
    @cache
    def pool() -> Pool:
        return Pool(Block, ALIGNMENT, driver().memory_bytes // IDLE_SHARE)

    def write(self, array: NDArray[Any]) -> None:
        if array.dtype != self.dtype.storage or not array.flags.c_contiguous:
            array = copy_converted(np.empty(self.shape, self.dtype.storage), array, self.dtype)
        upload(self.address, array.data)

    def view(self) -> NDArray[Any]:
        """A copy, once the queued work is done."""
        array = np.empty(self.shape, self.dtype.storage)
        download(array, self.address)
        return array

    def copy(self) -> Self:
        other = self.allocator(self.dtype, self.shape)()
        copy_on_card(other.address, self.address, self.nbytes)
        return other

    def lend(self) -> None:
        """Make ready for another library, whose streams may still use the memory after this buffer has died."""
        synchronize()
        _keep_past_a_wait(self)


@on_card
def _keep_past_a_wait(card: Driver, buffer: GpuBuffer) -> None:
    """The block goes back to the pool only after a wait for the card: a second object, held by the driver, owns it."""
    if not isinstance(buffer.__del__, partial):
        heir = object.__new__(GpuBuffer)
        heir.__del__, buffer.__del__ = buffer.__del__, partial(id, card.hold(heir))  # type: ignore[assignment]


@on_card
def upload(card: Driver, address: int, data: memoryview | bytearray) -> None:
    """Queue a copy of what `data` holds now. Large data goes through pinned memory, so the queue need not drain."""
    if (size := memoryview(data).nbytes) <= INLINE_BYTES:
        if size:
            card.pycuda.memcpy_htod_async(address, data)
        return
    source = np.frombuffer(data, np.uint8)
    for start, (pinned, free) in zip(range(0, size, _PINNED_BYTES), _pinned_pieces(card), strict=False):
        piece = source[start : start + _PINNED_BYTES]
        free.synchronize()
        pinned[: len(piece)] = piece
        card.pycuda.memcpy_htod_async(address + start, pinned[: len(piece)])
        free.record()


@cache
def _pinned_pieces(card: Driver) -> Iterator[tuple[NDArray[np.uint8], Any]]:
    """Pieces of pinned memory in turn, each with the event that follows its last use."""
    pycuda = card.pycuda
    pieces = [(pycuda.pagelocked_empty(_PINNED_BYTES, np.uint8), pycuda.Event()) for _ in range(_PINNED_PIECES)]
    return itertools.cycle(immortal(pieces))


@on_card
def download(card: Driver, array: NDArray[Any], address: int) -> None:
    """Fill a contiguous array, after all the queued work. Raises if an index check has failed in that."""
    if array.size:
        card.pycuda.memcpy_dtoh(array, address)
    else:
        card.pycuda.Context.synchronize()
    raise_failed_check()


@on_card
def copy_on_card(card: Driver, target: int, source: int, nbytes: int) -> None:
    if nbytes:
        card.pycuda.memcpy_dtod_async(target, source, nbytes)


@on_card
def synchronize(card: Driver) -> None:
    """Wait for all the queued work. Raises if an index check has failed in it."""
    card.pycuda.Context.synchronize()
    raise_failed_check()
