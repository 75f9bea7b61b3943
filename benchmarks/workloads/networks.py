"""The workloads that are whole networks: inference, and one step of training."""

import math

from benchmarks.workloads.case import Case, Draw, Values, bias, filters, image, labels, linear_layer, norm_layer

Weights = dict[str, tuple[Values, ...]]
CLASSES = 10
HEAD_WIDTH = 32
RESNET_BLOCKS = ((64, 1), (64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), (512, 1))
"""The channels and the stride of each residual block."""


def _operations(weight: Values, places: int) -> int:
    """Of applying a matrix to so many rows, or filters at so many pixels."""
    return 2 * places * math.prod(weight.shape)


def _linear_operations(weights: Weights, rows: int) -> int:
    return sum(_operations(layer[0], rows) for layer in weights.values() if layer[0].layout == "matrix")


def _mlp(xp, w, x):
    x = xp.relu(xp.linear(x, *w["first"]))
    x = xp.relu(xp.linear(x, *w["second"]))
    return xp.linear(x, *w["head"])


def _mlp_weights(inputs: int, first: int, second: int) -> Weights:
    return {
        "first": linear_layer(inputs, first),
        "second": linear_layer(first, second),
        "head": linear_layer(second, CLASSES),
    }


def small_mlp(draw: Draw) -> Case:
    inputs = draw.odd(32)
    weights = _mlp_weights(inputs, draw.near(64), draw.near(64))
    return Case(_mlp, (Values((1, inputs)),), CLASSES, _linear_operations(weights, 1), weights)


def mlp_step(draw: Draw) -> Case:
    def loss(xp, w, x, y):
        return xp.cross_entropy(_mlp(xp, w, x), y)

    batch, inputs = draw.odd(96), draw.near(784)
    weights = _mlp_weights(inputs, draw.width(160), draw.width(96))
    # Each product has two more for its gradients, but the input needs none.
    operations = 3 * _linear_operations(weights, batch) - _operations(weights["first"][0], batch)
    return Case(loss, (Values((batch, inputs)), labels(CLASSES, batch)), 1, operations, weights, "training")


def cnn_step(draw: Draw) -> Case:
    def loss(xp, w, x, y):
        for name in ("first", "second"):
            x = xp.max_pool2d(xp.relu(xp.conv2d(x, *w[name], padding=1)), 2)
        return xp.cross_entropy(xp.linear(xp.nchw(x).reshape((x.shape[0], -1)), *w["head"]), y)

    batch, side, first, second = draw.odd(64), draw.near(28), 32, 64
    weights = {
        "first": (filters(1, first, 3), bias(first)),
        "second": (filters(first, second, 3), bias(second)),
        "head": linear_layer(second * (side // 4) ** 2, CLASSES),
    }
    operations = (
        2 * _operations(weights["first"][0], batch * side**2)
        + 3 * _operations(weights["second"][0], batch * (side // 2) ** 2)
        + 3 * _linear_operations(weights, batch)
    )
    return Case(loss, (image(batch, 1, side, side), labels(CLASSES, batch)), 1, operations, weights, "training")


def _conv_norm(xp, x, layer, stride, padding):
    return xp.batch_norm(xp.conv2d(x, layer[0], stride=stride, padding=padding), *layer[1:])


def _resnet(xp, w, x):
    x = xp.max_pool2d(xp.relu(_conv_norm(xp, x, w["stem"], 2, 3)), 3, 2, 1)
    for block, (_, stride) in enumerate(RESNET_BLOCKS):
        shortcut = x if stride == 1 else _conv_norm(xp, x, w[f"shortcut{block}"], stride, 0)
        x = xp.relu(_conv_norm(xp, x, w[f"first{block}"], stride, 1))
        x = xp.relu(_conv_norm(xp, x, w[f"second{block}"], 1, 1) + shortcut)
    return xp.linear(xp.nchw(x).mean(axis=(2, 3)), *w["head"])


def resnet18(draw: Draw) -> Case:
    rows, columns, classes = draw.odd(224), draw.near(224), 1000
    convolutions = {"stem": (filters(3, 64, 7), 2)}  # with how many times smaller than the picture each result is
    channels, scale = 64, 4
    for block, (outputs, stride) in enumerate(RESNET_BLOCKS):
        scale *= stride
        convolutions[f"first{block}"] = filters(channels, outputs, 3), scale
        convolutions[f"second{block}"] = filters(outputs, outputs, 3), scale
        if stride > 1:
            convolutions[f"shortcut{block}"] = filters(channels, outputs, 1), scale
        channels = outputs

    weights: Weights = {"head": linear_layer(channels, classes)}
    operations = _linear_operations(weights, 1)
    for name, (weight, scale) in convolutions.items():
        variance, mean = norm_layer(weight.shape[0])
        weights[name] = (weight, mean, variance, *norm_layer(weight.shape[0]))
        operations += _operations(weight, math.ceil(rows / scale) * math.ceil(columns / scale))
    return Case(_resnet, (image(1, 3, rows, columns),), classes, operations, weights)


def _transformer(xp, w, x, layers, causal):
    batch, tokens, width = x.shape
    for n in range(layers):
        mixed = xp.linear(xp.layer_norm(x, (width,), *w[f"attention_norm{n}"]), *w[f"query_key_value{n}"])
        parts = xp.permute(mixed.reshape((batch, tokens, 3, -1, HEAD_WIDTH)), (2, 0, 3, 1, 4))
        heads = xp.scaled_dot_product_attention(*xp.unstack(parts), is_causal=causal)
        x = x + xp.linear(xp.permute(heads, (0, 2, 1, 3)).reshape((batch, tokens, width)), *w[f"merge{n}"])
        hidden = xp.gelu(xp.linear(xp.layer_norm(x, (width,), *w[f"mlp_norm{n}"]), *w[f"widen{n}"]))
        x = x + xp.linear(hidden, *w[f"narrow{n}"])
    return xp.layer_norm(x, (width,), *w["last_norm"])


def _transformer_weights(layers: int, width: int) -> Weights:
    layer = {
        "attention_norm": norm_layer(width),
        "query_key_value": linear_layer(width, 3 * width),
        "merge": linear_layer(width, width),
        "mlp_norm": norm_layer(width),
        "widen": linear_layer(width, 4 * width),
        "narrow": linear_layer(4 * width, width),
    }
    return {f"{name}{n}": layer[name] for n in range(layers) for name in layer} | {"last_norm": norm_layer(width)}


def encoder(draw: Draw) -> Case:
    layers, tokens, width = 6, draw.odd(100), HEAD_WIDTH * draw.near(12)

    def program(xp, w, x):
        return _transformer(xp, w, x, layers, causal=False)

    weights = _transformer_weights(layers, width)
    operations = _linear_operations(weights, tokens) + 4 * layers * tokens**2 * width
    return Case(program, (Values((1, tokens, width)),), tokens * width, operations, weights, has_attention=True)


def transformer_step(draw: Draw) -> Case:
    layers, batch, tokens, width, words = 2, draw.near(8), draw.odd(64), 128, draw.near(500)

    def loss(xp, w, text, following):
        table, positions = w["embedding"]
        x = _transformer(xp, w, xp.embedding(text, table) + positions, layers, causal=True)
        return xp.cross_entropy(xp.linear(x, *w["head"]).reshape((-1, words)), following.reshape((-1,)))

    weights = _transformer_weights(layers, width) | {
        "embedding": (Values((words, width)), Values((tokens, width))),
        "head": linear_layer(width, words),
    }
    forward = _linear_operations(weights, batch * tokens) + 2 * layers * batch * tokens**2 * width
    return Case(loss, (labels(words, batch, tokens),) * 2, 1, 3 * forward, weights, "training", has_attention=True)
