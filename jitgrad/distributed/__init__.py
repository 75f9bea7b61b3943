"""Several processes, started by `mpiexec`: collectives on tensors, and data-parallel training.

Under a launcher, importing this starts MPI.
"""

from jitgrad.distributed.collectives import all_gather, all_reduce, barrier, broadcast, rank, reduce_scatter, world_size
from jitgrad.distributed.training import average_gradients, replicate, save
from jitgrad.engine.world import join_job
from jitgrad.errors import DistributedError

__all__ = [
    "DistributedError", "all_gather", "all_reduce", "average_gradients", "barrier", "broadcast", "rank",
    "reduce_scatter", "replicate", "save", "world_size",
]  # fmt: skip

join_job()
