"""JAX, with layers written as Flax writes them and Adam as Optax does."""

from functools import cached_property, partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.frameworks import ARRAYS, ELEMENTWISE, LEARNING_RATE, ChoosesLayout, functions_of

# Every call is waited for, so handing it to another thread only adds to its time.
jax.config.update("jax_cpu_enable_async_dispatch", False)


class Images:
    """The layers that depend on the order of an image's axes."""

    def __init__(self, channels_last: bool) -> None:
        self.image, self.filter = ("NHWC", "HWIO") if channels_last else ("NCHW", "OIHW")

    def _by_axis(self, other, **values):
        return tuple(values.get(axis, other) for axis in self.image)

    def _by_channel(self, vector):
        return vector.reshape(self._by_axis(1, C=-1))

    def nchw(self, x):
        return x.transpose([self.image.index(axis) for axis in "NCHW"])

    def conv2d(self, x, weight, bias=None, stride=1, padding=0, groups=1):
        axes = self.image, self.filter, self.image
        x = lax.conv_general_dilated(
            x, weight, (stride,) * 2, [(padding, padding)] * 2, dimension_numbers=axes, feature_group_count=groups
        )
        return x if bias is None else x + self._by_channel(bias)

    def concat_channels(self, images):
        return jnp.concatenate(images, self.image.index("C"))

    def upsample(self, x):
        return x.repeat(2, self.image.index("H")).repeat(2, self.image.index("W"))

    def resize(self, x, size):
        shape = [{"H": size[0], "W": size[1]}.get(axis, n) for axis, n in zip(self.image, x.shape, strict=True)]
        return jax.image.resize(x, shape, "bilinear", antialias=False)

    def batch_norm(self, x, mean, variance, weight, bias):
        scale = weight * lax.rsqrt(variance + 1e-5)
        return x * self._by_channel(scale) + self._by_channel(bias - mean * scale)

    def max_pool2d(self, x, side, stride=None, padding=0):
        window, strides = (self._by_axis(1, H=n, W=n) for n in (side, stride or side))
        edges = [(n, n) for n in self._by_axis(0, H=padding, W=padding)]
        return lax.reduce_window(x, -jnp.inf, lax.max, window, strides, edges)


def _attention(query, key, value, is_causal):
    heads = (x.swapaxes(1, 2) for x in (query, key, value))
    return jax.nn.dot_product_attention(*heads, is_causal=is_causal).swapaxes(1, 2)


def _cross_entropy(logits, labels):
    return (jax.nn.logsumexp(logits, axis=1) - jnp.take_along_axis(logits, labels[:, None], axis=1)[:, 0]).mean()


def _lstm(x, of_input, of_hidden, *biases):
    def step(state, given):
        admit, forget, candidate, emit = jnp.split(given + state[0] @ of_hidden.T, 4, axis=-1)
        cell = jax.nn.sigmoid(forget) * state[1] + jax.nn.sigmoid(admit) * jnp.tanh(candidate)
        hidden = jax.nn.sigmoid(emit) * jnp.tanh(cell)
        return (hidden, cell), hidden

    return lax.scan(step, (jnp.zeros((x.shape[1], of_hidden.shape[1])),) * 2, x @ of_input.T + sum(biases))[1]


def _add_rows(weights, name, rows, values):
    weights[name] = (weights[name][0].at[rows].add(values),)


def _adam(state, gradients, decay=0.9, square_decay=0.999):
    weights, means, squares, count = state
    count = count + 1
    means = jax.tree.map(lambda mean, g: decay * mean + (1 - decay) * g, means, gradients)
    squares = jax.tree.map(lambda square, g: square_decay * square + (1 - square_decay) * g * g, squares, gradients)
    rate, correction = LEARNING_RATE / (1 - decay**count), 1 / (1 - square_decay**count)
    weights = jax.tree.map(lambda w, m, s: w - rate * m / (jnp.sqrt(s * correction) + 1e-8), weights, means, squares)
    return weights, means, squares, count


def _blocking(function):
    def call(*inputs):
        result = function(*inputs)
        (result[0] if isinstance(result, tuple | list) else result).block_until_ready()  # results are ready together
        return result

    return call


_ON_IMAGES = ("nchw", "conv2d", "batch_norm", "max_pool2d", "concat_channels", "upsample", "resize")
_BY_AXIS = {"concat": jnp.concatenate, "unstack": lambda x, axis=0: jnp.unstack(x, axis=axis)}


class Jax(ChoosesLayout):
    seed = 0
    """While a program is traced, an input: with a constant key, XLA would draw the numbers as it compiles."""

    def build(self, seed):
        with self.mode():
            return super().build(seed)

    def mode(self):
        return jax.enable_x64() if self.case.inputs[0].dtype == "float64" else super().mode()

    @cached_property
    def xp(self):
        return SimpleNamespace(
            **functions_of(lax, ELEMENTWISE),
            **functions_of(Images(self.channels_last), _ON_IMAGES),
            **functions_of(jnp, (*ARRAYS, "amin", "astype", "cumsum", "eye", "stack", "zeros")) | _BY_AXIS,
            **functions_of(jax, ("grad", "vmap")),
            **functions_of(jax.nn, ("logsumexp", "relu6", "sigmoid")),
            add_rows=_add_rows,
            bincount=lambda x, bins: jnp.bincount(x, length=bins),
            conv1d=lambda x, weight, stride: lax.conv(x, weight, (stride,), "VALID"),
            lstm=_lstm,
            normal=lambda shape: jax.random.normal(jax.random.key(self.seed), shape),
            scan=lax.scan,
            segment_sum=jax.ops.segment_sum,
            topk=lax.top_k,
            cross_entropy=_cross_entropy,
            embedding=lambda indices, table: table[indices],
            gelu=partial(jax.nn.gelu, approximate=False),
            layer_norm=lambda x, shape, weight, bias: jax.nn.standardize(x, epsilon=1e-5) * weight + bias,
            linear=lambda x, weight, bias: x @ weight + bias,
            pad=lambda x, edges: jnp.pad(x, (edges[2:], edges[:2])),
            permute=jnp.transpose,
            relu=jax.nn.relu,
            scaled_dot_product_attention=_attention,
            softmax=jax.nn.softmax,
        )

    def tensor(self, array, layout):
        orders = {"matrix": (1, 0)} | ({"image": (0, 2, 3, 1), "filter": (2, 3, 1, 0)} if self.channels_last else {})
        array = array.transpose(orders[layout]) if layout in orders else array
        return jax.device_put(np.ascontiguousarray(array)).block_until_ready()

    def numpy(self, result):
        return self.xp.nchw(np.asarray(result)) if result.ndim == 4 else np.asarray(result)

    def eager(self, weights):
        return _blocking(self.bind(weights))

    def compiled(self, weights):
        if not self.case.updates:
            return _blocking(self._jit(self.bind(weights)))

        @partial(jax.jit, donate_argnums=0)
        def update(state, *inputs):
            return self.case.program(self.xp, state, *inputs), state

        def step(*inputs):
            nonlocal weights
            result, weights = update(weights, *inputs)
            return result

        return _blocking(step)

    def gradient(self, weights):
        def gradients(state, *inputs):
            of_weights, of_inputs = jax.grad(self.objective, (0, 1))(state, self.free(inputs), inputs)
            return [*(each for name in weights for each in of_weights[name]), *of_inputs]

        return _blocking(partial(self._jit(gradients), weights))

    def _jit(self, function):
        if "normal" not in self.case.program.__code__.co_names:
            return jax.jit(function)

        def seeded(seed, *inputs):
            self.seed = seed
            return function(*inputs)

        return partial(jax.jit(seeded), jnp.asarray(0))

    def training(self, weights):
        @partial(jax.jit, donate_argnums=0)
        def update(state, *inputs):
            loss, gradients = jax.value_and_grad(self.case.program, argnums=1)(self.xp, state[0], *inputs)
            return loss, _adam(state, gradients)

        def step(*inputs):
            nonlocal state
            loss, state = update(state, *inputs)
            return loss.block_until_ready()

        means, squares = (jax.tree.map(jnp.zeros_like, weights) for _ in range(2))
        state = weights, means, squares, jnp.zeros((), jnp.float32)
        return step
