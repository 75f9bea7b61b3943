"""The functions that `Tensor` has as methods, written out so that editors and type checkers see them."""

from jitgrad.tensor import creation, functions, random, selecting
from jitgrad.tensor.lazy.handle import Handle


class Methods(Handle):
    __slots__ = ()

    # Creation
    arange = staticmethod(creation.arange)
    empty = staticmethod(creation.empty)
    eye = staticmethod(creation.eye)
    full = staticmethod(creation.full)
    linspace = staticmethod(creation.linspace)
    ones = staticmethod(creation.ones)
    zeros = staticmethod(creation.zeros)
    rand = staticmethod(random.rand)
    randint = staticmethod(random.randint)
    randn = staticmethod(random.randn)
    empty_like = creation.empty_like
    full_like = creation.full_like
    ones_like = creation.ones_like
    zeros_like = creation.zeros_like

    # Elementwise
    abs = functions.abs
    acos = functions.acos
    acosh = functions.acosh
    add = functions.add
    asin = functions.asin
    asinh = functions.asinh
    astype = creation.astype
    atan = functions.atan
    atan2 = functions.atan2
    atanh = functions.atanh
    bitcast = functions.bitcast
    bitwise_and = functions.bitwise_and
    bitwise_invert = functions.bitwise_invert
    bitwise_left_shift = functions.bitwise_left_shift
    bitwise_or = functions.bitwise_or
    bitwise_right_shift = functions.bitwise_right_shift
    bitwise_xor = functions.bitwise_xor
    ceil = functions.ceil
    clip = functions.clip
    conj = functions.conj
    copysign = functions.copysign
    cos = functions.cos
    cosh = functions.cosh
    divide = functions.divide
    equal = functions.equal
    erf = functions.erf
    exp = functions.exp
    expm1 = functions.expm1
    floor = functions.floor
    floor_divide = functions.floor_divide
    greater = functions.greater
    greater_equal = functions.greater_equal
    hypot = functions.hypot
    imag = functions.imag
    isclose = functions.isclose
    isfinite = functions.isfinite
    isinf = functions.isinf
    isnan = functions.isnan
    less = functions.less
    less_equal = functions.less_equal
    log = functions.log
    log1p = functions.log1p
    log2 = functions.log2
    log10 = functions.log10
    logaddexp = functions.logaddexp
    logical_and = functions.logical_and
    logical_not = functions.logical_not
    logical_or = functions.logical_or
    logical_xor = functions.logical_xor
    maximum = functions.maximum
    minimum = functions.minimum
    multiply = functions.multiply
    negative = functions.negative
    nextafter = functions.nextafter
    not_equal = functions.not_equal
    positive = functions.positive
    pow = functions.pow
    real = functions.real
    reciprocal = functions.reciprocal
    remainder = functions.remainder
    round = functions.round
    rsqrt = functions.rsqrt
    sign = functions.sign
    signbit = functions.signbit
    sin = functions.sin
    sinh = functions.sinh
    sqrt = functions.sqrt
    square = functions.square
    subtract = functions.subtract
    tan = functions.tan
    tanh = functions.tanh
    trunc = functions.trunc
    where = functions.where

    # Reductions
    all = functions.all
    any = functions.any
    argmax = functions.argmax
    argmin = functions.argmin
    count_nonzero = functions.count_nonzero
    cumulative_prod = functions.cumulative_prod
    cumulative_sum = functions.cumulative_sum
    logsumexp = functions.logsumexp
    max = functions.max
    mean = functions.mean
    min = functions.min
    prod = functions.prod
    std = functions.std
    sum = functions.sum
    var = functions.var

    # Shapes
    broadcast_arrays = functions.broadcast_arrays
    broadcast_to = functions.broadcast_to
    concat = staticmethod(functions.concat)
    diff = functions.diff
    expand_dims = functions.expand_dims
    flatten = functions.flatten
    flip = functions.flip
    matrix_transpose = functions.matrix_transpose
    meshgrid = functions.meshgrid
    moveaxis = functions.moveaxis
    pad = functions.pad
    permute_dims = functions.permute_dims
    repeat = selecting.repeat
    reshape = functions.reshape
    roll = functions.roll
    split = functions.split
    squeeze = functions.squeeze
    stack = staticmethod(functions.stack)
    swapaxes = functions.swapaxes
    tile = functions.tile
    tril = functions.tril
    triu = functions.triu
    unstack = functions.unstack

    # Indexing
    index_add = functions.index_add
    scatter = functions.scatter
    scatter_add = functions.scatter_add
    segment_sum = functions.segment_sum
    take = functions.take
    take_along_axis = functions.take_along_axis

    # Sorting and selecting
    argsort = functions.argsort
    searchsorted = functions.searchsorted
    sort = functions.sort
    bincount = selecting.bincount
    histogram = selecting.histogram
    nonzero = selecting.nonzero
    topk = selecting.topk
    unique_all = selecting.unique_all
    unique_counts = selecting.unique_counts
    unique_inverse = selecting.unique_inverse
    unique_values = selecting.unique_values

    # Products
    matmul = functions.matmul
    outer = functions.outer
    tensordot = functions.tensordot
    vecdot = functions.vecdot
    einsum = staticmethod(functions.einsum)

    # Activations
    elu = functions.elu
    gelu = functions.gelu
    hardtanh = functions.hardtanh
    leaky_relu = functions.leaky_relu
    log_softmax = functions.log_softmax
    relu = functions.relu
    relu6 = functions.relu6
    sigmoid = functions.sigmoid
    silu = functions.silu
    softmax = functions.softmax
    softplus = functions.softplus
