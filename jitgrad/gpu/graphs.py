"""A straight run of kernels as CUDA graphs: one launch for all of them, with whatever addresses a call has."""

from __future__ import annotations

import ctypes
from collections import defaultdict
from collections.abc import Sequence
from ctypes import c_size_t, c_uint, c_void_p, pointer
from functools import cache
from itertools import compress, count
from operator import ne
from typing import Any

from jitgrad.gpu.driver import Driver
from jitgrad.gpu.parameters import Parameters
from jitgrad.runtime.lifetime import immortal

Bases = tuple[int, ...]

GRAPHS_PER_RUN = 4
"""The pool gives a loop two or three sets of addresses in turn. Each set has a graph, which then needs no update."""

_NON_BLOCKING, _RELAXED_CAPTURE, _SET_DEPENDENCIES = 1, 2, 1
_DEFAULT_STREAM = (None,)
_BUFFER_POINTER, _BUFFER_SIZE = 1, 2
_PROGRAMMATIC_EDGE = bytes([1, 0, 1, 0, 0, 0, 0, 0])  # CUgraphEdgeData: the next kernel starts early, and waits inside
_PROGRAMMATIC_DRIVER = 12_030


class _KernelNode(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS_v2."""

    _fields_ = (
        ("function", c_void_p),
        ("grid_block_and_shared_bytes", c_uint * 7),
        ("parameters", c_void_p),
        ("extra", c_void_p),
        ("kernel", c_void_p),
        ("context", c_void_p),
    )


class Run:
    def __init__(self, card: Driver, launches: Sequence[Parameters]) -> None:
        self.card, self.launches = card, launches
        self.graphs: dict[Bases, Graph] = {}
        self.users: defaultdict[int, set[int]] = defaultdict(set)
        """The launches that each base is a part of."""
        for number, launch in enumerate(launches):
            for base, _ in launch.words:
                self.users[base].add(number)

    def queue(self, bases: Bases, queued: list[int]) -> None:
        """The launch and the adding of its status to `queued` are one step, which Ctrl-C cannot break into."""
        if (graph := self.graphs.get(bases)) is None:
            if not self.launches:
                return
            graph = self.graphs[bases] = self._graph_for(bases)
        queued += map(self.card.library.cuGraphLaunch, (graph.executable,), _DEFAULT_STREAM)
        if queued[-1]:
            self.card.check(queued[-1])

    def _graph_for(self, bases: Bases) -> Graph:
        if len(self.graphs) < GRAPHS_PER_RUN:
            return Graph(self.card, self.launches, bases)
        graph = self.graphs.pop(old := next(iter(self.graphs)))
        for number in set().union(*map(self.users.__getitem__, compress(count(), map(ne, old, bases)))):
            graph.update(number, self.launches[number].packed(bases))
        return graph


class Graph:
    """Launches in a chain. An update leaves alone the launches of the graph that are already queued."""

    def __init__(self, card: Driver, launches: Sequence[Parameters], bases: Bases) -> None:
        self.card, self.executable, graph = card, c_void_p(), c_void_p()
        self.receipt = card.hold(_Handles(card.library, graph, self.executable))
        library, stream = card.library, _capturing_stream(card)
        handle, captured, end = c_void_p(stream.handle), pointer(graph), library.cuStreamEndCapture
        try:  # Ctrl-C may come after any call, and a capture that is left open would make every later wait fail
            card.is_capturing = True
            card.check(library.cuStreamBeginCapture_v2(handle, _RELAXED_CAPTURE))
            self.nodes = [self._capture(launch, bases, stream) for launch in launches]
        finally:
            card.is_capturing = False
            status = end(handle, captured)
        card.check(status or library.cuGraphInstantiateWithFlags(pointer(self.executable), graph, ctypes.c_uint64(0)))
        self.updates: dict[int, _Update] = {}

    def _capture(self, launch: Parameters, bases: Bases, stream: Any) -> c_void_p:
        card, handle = self.card, c_void_p(stream.handle)
        launch.launch_on(stream, bases)
        state, last, length = pointer(ctypes.c_int()), pointer(ctypes.POINTER(c_void_p)()), pointer(c_size_t())
        card.check(card.library.cuStreamGetCaptureInfo_v2(handle, state, None, None, last, length))
        node = c_void_p(last[0][0])
        if card.target.is_hopper_or_later and card.version >= _PROGRAMMATIC_DRIVER:
            edge = (pointer(node), _PROGRAMMATIC_EDGE, c_size_t(1))
            card.check(card.library.cuStreamUpdateCaptureDependencies_v2(handle, *edge, _SET_DEPENDENCIES))
        return node

    def update(self, number: int, packed: bytes) -> None:
        card, node = self.card, self.nodes[number]
        if (update := self.updates.get(number)) is None:
            update = self.updates[number] = _Update(card, node, len(packed))
        update.data.raw = packed
        card.check(card.library.cuGraphExecKernelNodeSetParams_v2(self.executable, node, update.node))


class _Update:
    """A node as it was captured, but with its parameters taken from `data`."""

    def __init__(self, card: Driver, node: c_void_p, size: int) -> None:
        self.node, self.data, self._size = pointer(_KernelNode()), ctypes.create_string_buffer(size), c_size_t(size)
        card.check(card.library.cuGraphKernelNodeGetParams_v2(node, self.node))
        data, length = map(ctypes.addressof, (self.data, self._size))
        self._extra = (c_void_p * 5)(_BUFFER_POINTER, data, _BUFFER_SIZE, length, None)
        self.node[0].parameters, self.node[0].extra = None, ctypes.addressof(self._extra)


class _Handles:
    """Frees a graph when it dies, as pycuda's objects free what they stand for."""

    def __init__(self, library: Any, graph: c_void_p, executable: c_void_p) -> None:
        self.parts = (library.cuGraphExecDestroy, executable), (library.cuGraphDestroy, graph)

    def __del__(self) -> None:
        for destroy, handle in self.parts:
            if handle:
                destroy(handle)


@cache
def _capturing_stream(card: Driver) -> Any:
    return immortal(card.pycuda.Stream(_NON_BLOCKING))
