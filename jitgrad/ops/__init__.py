"""Array operations as pure functions from nodes and scalars to nodes. Each topic's `__all__` names its public ones."""
# ruff: noqa: F403

from jitgrad.ops.counting import *
from jitgrad.ops.creation import *
from jitgrad.ops.datatypes import *
from jitgrad.ops.einstein import *
from jitgrad.ops.elementwise import *
from jitgrad.ops.gathering import *
from jitgrad.ops.indexing import *
from jitgrad.ops.linalg import *
from jitgrad.ops.manipulation import *
from jitgrad.ops.neural.activations import *
from jitgrad.ops.neural.attention import *
from jitgrad.ops.neural.convolution import *
from jitgrad.ops.neural.distances import *
from jitgrad.ops.neural.interpolation import *
from jitgrad.ops.neural.layers import *
from jitgrad.ops.neural.losses import *
from jitgrad.ops.neural.normalization import *
from jitgrad.ops.neural.pooling import *
from jitgrad.ops.nodes import detach as detach
from jitgrad.ops.nodes import extent_value as extent_value
from jitgrad.ops.ordering import *
from jitgrad.ops.padding import *
from jitgrad.ops.promotion import Operand as Operand
from jitgrad.ops.promotion import as_dtype as as_dtype
from jitgrad.ops.random import *
from jitgrad.ops.reductions import *
