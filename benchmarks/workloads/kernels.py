"""The workloads of one kernel or a few, each written the way a user would."""

import math

from benchmarks.workloads.case import Case, Draw, Kind, Values, bias, filters, image, linear_layer, norm_layer


def three_operations(draw: Draw, kind: Kind = "compiled") -> Case:
    def program(xp, w, x, y):
        return xp.relu(x * y + x)

    count = draw.odd(48)
    return Case(program, (Values((count,)),) * 2, count, kind=kind)


def eager_operations(draw: Draw) -> Case:
    return three_operations(draw, "eager")


def bias_gelu(draw: Draw) -> Case:
    def program(xp, w, x):
        return xp.gelu(x + w["bias"][0])

    rows, width = draw.odd(2000), draw.near(1000)
    return Case(program, (Values((rows, width), -4, 4),), rows * width, weights={"bias": (bias(width),)})


def black_scholes(draw: Draw, options: int = 1_000_000) -> Case:
    rate, volatility = 0.02, 0.3

    def program(xp, w, spot, strike, years):
        deviation = volatility * xp.sqrt(years)
        d1 = (xp.log(spot / strike) + (rate + volatility**2 / 2) * years) / deviation
        d2 = d1 - deviation
        n1, n2 = 0.5 + 0.5 * xp.erf(d1 * 0.5**0.5), 0.5 + 0.5 * xp.erf(d2 * 0.5**0.5)
        discounted = strike * xp.exp(-rate * years)
        return spot * n1 - discounted * n2, discounted * (1 - n2) - spot * (1 - n1)

    shape = (draw.odd(options),)
    return Case(program, (Values(shape, 50, 150), Values(shape, 50, 150), Values(shape, 0.25, 5)), 2 * shape[0])


def softmax(draw: Draw, rows: int = 1500, width: int = 1000) -> Case:
    def program(xp, w, x):
        return xp.softmax(x, -1)

    rows, width = draw.near(rows), draw.odd(width)
    return Case(program, (Values((rows, width), -5, 5),), rows * width)


def add_layer_norm(draw: Draw, tokens: int = 160, width: int | None = None) -> Case:
    def program(xp, w, x, residual):
        return xp.layer_norm(x + residual, x.shape[-1:], *w["norm"])

    batch, tokens, width = 8, draw.odd(tokens), width or draw.near(768)
    inputs = (Values((batch, tokens, width)),) * 2
    return Case(program, inputs, batch * tokens * width, weights={"norm": norm_layer(width)})


def standardise(draw: Draw) -> Case:
    def program(xp, w, table):
        return (table - table.mean(axis=0)) / table.std(axis=0, correction=0)

    rows, columns = draw.odd(20_000), draw.near(50)
    return Case(program, (Values((rows, columns), -2, 6),), rows * columns)


def gravity(draw: Draw, bodies: int = 1500) -> Case:
    def program(xp, w, position, mass):
        offset = position[None, :, :] - position[:, None, :]
        inverse = xp.rsqrt((offset * offset).sum(axis=2) + 0.01)
        return (offset * (mass * inverse * inverse * inverse)[:, :, None]).sum(axis=1)

    bodies = draw.odd(bodies)
    return Case(program, (Values((bodies, 3)), Values((bodies,), 0.5, 2)), 3 * bodies, 19 * bodies**2)


def nearest_centre(draw: Draw) -> Case:
    def program(xp, w, points, centres):
        return ((points[:, None, :] - centres[None, :, :]) ** 2).sum(axis=2).argmin(axis=1)

    points, centres, width = draw.odd(20_000), draw.near(64), draw.near(16)
    # Whole coordinates make every distance exact in any order of summing, so rounding cannot change a winner.
    inputs = tuple(Values((count, width), 0, 256, whole=True) for count in (points, centres))
    return Case(program, inputs, points, 3 * points * centres * width)


def heat_stencil(draw: Draw) -> Case:
    steps = 4

    def program(xp, w, heat):
        for _ in range(steps):
            edged = xp.pad(heat, (1, 1, 1, 1))
            heat = heat + 0.2 * (edged[:-2, 1:-1] + edged[2:, 1:-1] + edged[1:-1, :-2] + edged[1:-1, 2:] - 4 * heat)
        return heat

    rows, columns = draw.near(1000), draw.odd(1000)
    return Case(program, (Values((rows, columns)),), rows * columns, 7 * steps * rows * columns)


def transpose_add(draw: Draw) -> Case:
    def program(xp, w, x, y):
        return x + y.T

    rows, columns = draw.odd(1000), draw.near(1000)
    return Case(program, (Values((rows, columns)), Values((columns, rows))), rows * columns)


def _product(xp, w, a, b):
    return a @ b


def matmul(m: int, k: int, n: int) -> Case:
    return Case(_product, (Values((m, k)), Values((k, n))), m * n, 2 * m * k * n)


def large_matmul(draw: Draw) -> Case:
    return matmul(draw.odd(1000), draw.near(1000), draw.near(1000))


def small_matmul(draw: Draw) -> Case:
    return matmul(draw.odd(70), draw.near(70), draw.near(70))


def batched_matmul(draw: Draw) -> Case:
    batch, m, k, n = draw.near(300), draw.odd(24), draw.near(24), draw.near(24)
    return Case(_product, (Values((batch, m, k)), Values((batch, k, n))), batch * m * n, 2 * batch * m * k * n)


def linear_gelu(draw: Draw) -> Case:
    def program(xp, w, x):
        return xp.gelu(xp.linear(x, *w["linear"]))

    m, k, n = draw.odd(100), draw.width(768), draw.width(2304)
    return Case(program, (Values((m, k), -4, 4),), m * n, 2 * m * k * n, {"linear": linear_layer(k, n)})


def matrix_vector(draw: Draw) -> Case:
    m, k = draw.near(5000), draw.odd(5000)
    return Case(_product, (Values((m, k)), Values((k,))), m, 2 * m * k)


def _convolution(x: Values, weights: tuple[Values, ...]) -> Case:
    batch, channels, rows, columns = x.shape
    outputs, inputs, side, _ = weights[0].shape

    def program(xp, w, x):
        return xp.conv2d(x, *w["conv"], padding=side // 2, groups=channels // inputs)

    results = batch * outputs * rows * columns
    return Case(program, (x,), results, 2 * results * inputs * side * side, {"conv": weights})


def conv_3x3(draw: Draw) -> Case:
    inputs, outputs = draw.width(104), draw.width(104)
    return _convolution(image(1, inputs, draw.odd(58), draw.near(58)), (filters(inputs, outputs, 3), bias(outputs)))


def depthwise_3x3(draw: Draw) -> Case:
    channels = draw.width(144)
    return _convolution(image(1, channels, draw.odd(75), draw.near(75)), (filters(1, channels, 3), bias(channels)))


def blur_5x5(draw: Draw) -> Case:
    return _convolution(image(1, 1, draw.near(1080), draw.odd(1920)), (Values((1, 1, 5, 5), 0, 0.08, "filter"),))


def causal_attention(draw: Draw, batch: tuple[int, int] = (1, 12), tokens: int = 700, width: int = 64) -> Case:
    def program(xp, w, query, key, value):
        return xp.scaled_dot_product_attention(query, key, value, is_causal=True)

    tokens = draw.odd(tokens)
    results = math.prod(batch) * tokens * width
    inputs = (Values((*batch, tokens, width), -2, 2),) * 3
    return Case(program, inputs, results, 2 * results * tokens, has_attention=True)
