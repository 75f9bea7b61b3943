"""Whole programs of the kinds that users bring, each written the way a user would. `draw.job` sizes the work."""

import math

from benchmarks.workloads.case import Case, Draw, Values, bias, filters, image, labels, linear_layer

LOOPS = ("onnxruntime",)
"""The peers that cannot run a loop, a transform or an update that PyTorch's exporter has seen."""


def lstm(draw: Draw) -> Case:
    def program(xp, w, x):
        return xp.lstm(x, *w["cell"])

    steps, batch, inputs, hidden = draw.job(60), draw.near(16), draw.width(96), draw.width(192)
    gates = [Values(shape, -0.08, 0.08) for shape in ((4 * hidden, inputs), (4 * hidden, hidden), *[(4 * hidden,)] * 2)]
    operations = 8 * steps * batch * hidden * (inputs + hidden)
    return Case(program, (Values((steps, batch, inputs)),), steps * batch * hidden, operations, {"cell": tuple(gates)})


def _conv(inputs: int, outputs: int, side: int) -> tuple[Values, Values]:
    return filters(inputs, outputs, side), bias(outputs)


def unet(draw: Draw) -> Case:
    widths = (16, 32, 64, 128)

    def twice(xp, w, name, x):
        return xp.relu(xp.conv2d(xp.relu(xp.conv2d(x, *w[f"{name}a"], padding=1)), *w[f"{name}b"], padding=1))

    def program(xp, w, x):
        skips = [twice(xp, w, "down0", x)]
        for level in range(1, len(widths)):
            skips.append(twice(xp, w, f"down{level}", xp.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        while skips:
            x = twice(xp, w, f"up{len(skips) - 1}", xp.concat_channels([xp.upsample(x), skips.pop()]))
        return xp.sigmoid(xp.conv2d(x, *w["head"]))

    rows, columns = (8 * draw.job(17, axes=2) for _ in range(2))
    weights, operations = {"head": _conv(widths[0], 2, 1)}, 0
    for level, (above, width, below) in enumerate(zip((3, *widths), widths, (*widths[1:], 0), strict=False)):
        for name, inputs in {f"down{level}": above, **({f"up{level}": below + width} if below else {})}.items():
            weights |= {f"{name}a": _conv(inputs, width, 3), f"{name}b": _conv(width, width, 3)}
            operations += 18 * (inputs + width) * width * rows * columns // 4**level
    return Case(program, (image(1, 3, rows, columns),), 2 * rows * columns, operations, weights)


def mobilenet(draw: Draw) -> Case:
    """Version 2's inverted residual blocks, with the norms folded into the convolutions."""
    blocks = ((16, 24, 2), (24, 24, 1), (24, 32, 2), (32, 32, 1), (32, 64, 2), (64, 64, 1), (64, 96, 1), (96, 160, 2))

    def program(xp, w, x):
        x = xp.relu6(xp.conv2d(x, *w["stem"], stride=2, padding=1))
        for n, (inputs, outputs, stride) in enumerate(blocks):
            y = xp.relu6(xp.conv2d(x, *w[f"widen{n}"]))
            y = xp.relu6(xp.conv2d(y, *w[f"depth{n}"], stride=stride, padding=1, groups=6 * inputs))
            y = xp.conv2d(y, *w[f"narrow{n}"])
            x = x + y if inputs == outputs else y
        return xp.linear(xp.nchw(x).mean(axis=(2, 3)), *w["head"])

    rows, columns = (draw.job(224, axes=2) for _ in range(2))
    weights = {"stem": _conv(3, 16, 3), "head": linear_layer(160, 100)}
    pixels = rows * columns // 4
    operations = 2 * 27 * 16 * pixels
    for n, (inputs, outputs, stride) in enumerate(blocks):
        wide = 6 * inputs
        weights |= {f"widen{n}": _conv(inputs, wide, 1), f"depth{n}": _conv(1, wide, 3)}
        weights[f"narrow{n}"] = _conv(wide, outputs, 1)
        operations += 2 * wide * (inputs * pixels + (9 + outputs) * (pixels := pixels // stride**2))
    return Case(program, (image(1, 3, rows, columns),), 100, operations, weights)


def sparse_embedding(draw: Draw) -> Case:
    """A step of matrix factorisation, which changes only the rows that it has read."""

    def program(xp, w, ratings, users, items):
        user, item = w["users"][0][users], w["films"][0][items]
        error = (user * item).sum(axis=1) - ratings
        xp.add_rows(w, "users", users, -0.05 * error[:, None] * item)
        xp.add_rows(w, "films", items, -0.05 * error[:, None] * user)
        return (error * error).mean()

    batch, rows, width = draw.job(4000), draw.near(200_000), draw.width(64)
    weights = {name: (Values((rows, width), -0.2, 0.2),) for name in ("users", "films")}
    inputs = (Values((batch,)), labels(rows, batch), labels(rows, batch))
    return Case(program, inputs, 1, 0, weights, updates=True, has_gradient=False, without=LOOPS)


def kalman(draw: Draw) -> Case:
    """Tracks of position and velocity in the plane, whose positions are measured."""

    def program(xp, w, measured):
        motion, eye = w["noise"][0] + xp.eye(4), xp.eye(4)

        def step(state, seen):
            mean, spread = state[0] @ motion.T, motion @ state[1] @ motion.T + 0.01 * eye
            (a, b), (c, d) = (xp.unstack(row, 1) for row in xp.unstack(spread[:, :2, :2] + 0.1 * eye[:2, :2], 1))
            inverse = xp.stack([xp.stack([d, -b], 1), xp.stack([-c, a], 1)], 1) / (a * d - b * c)[:, None, None]
            gain = spread[:, :, :2] @ inverse
            mean = mean + (gain @ (seen - mean[:, :2])[:, :, None])[:, :, 0]
            return (mean, spread - gain @ spread[:, :2]), mean

        zeros = xp.zeros((measured.shape[1], 4))
        return xp.scan(step, (zeros, zeros[:, :, None] + eye), measured)[1]

    steps, tracks = draw.near(100), draw.job(200)
    weights = {"noise": (Values((4, 4), -0.05, 0.05),)}
    updates = steps * tracks
    return Case(program, (Values((steps, tracks, 2)),), 4 * updates, 450 * updates, weights, without=LOOPS)


def runge_kutta(draw: Draw) -> Case:
    """Lorenz's equations, for too short a time for chaos to magnify the rounding."""
    steps, dt = 100, 0.003

    def program(xp, w, start):
        def slope(point):
            x, y, z = xp.unstack(point, 1)
            return xp.stack([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z], 1)

        def step(point, _):
            k1 = slope(point)
            k2 = slope(point + dt / 2 * k1)
            k3 = slope(point + dt / 2 * k2)
            return point + dt / 6 * (k1 + 2 * k2 + 2 * k3 + slope(point + dt * k3)), None

        return xp.scan(step, start, None, steps)[0]

    points = draw.job(2000)
    return Case(program, (Values((points, 3), -10, 10),), 3 * points, 70 * steps * points, without=LOOPS)


def monte_carlo(draw: Draw) -> Case:
    """Asian options. Each framework draws its own numbers, so the prices agree only statistically."""
    paths, steps = draw.job(20_000), draw.near(64)

    def program(xp, w, strikes, volatility):
        moves = volatility * xp.normal((paths, steps)) / steps**0.5 + (0.02 - volatility**2 / 2) / steps
        average = 100 * xp.exp(xp.cumsum(moves, 1)).mean(axis=1)
        return xp.relu(average[:, None] - strikes).mean(axis=0)

    return Case(program, (Values((9,), 95, 105), Values((1,), 0.2, 0.3)), 9, tolerance=10 / paths**0.5)


def resize(draw: Draw) -> Case:
    """A photograph is shrunk bilinearly and normalised."""
    rows, columns = draw.job(1080, axes=2), draw.job(1920, axes=2)
    size = (rows * 5 // 8, columns * 5 // 8)

    def program(xp, w, x):
        return (xp.resize(x, size) - 0.45) / 0.25

    # The places of the samples are rounded to float32, which is 1e-4 of a pixel in so wide a picture.
    return Case(program, (image(1, 3, rows, columns),), 3 * math.prod(size), tolerance=2e-3)


def histogram(draw: Draw) -> Case:
    bins = 256

    def program(xp, w, x):
        return xp.bincount(xp.astype(xp.clip(x * x * bins, 0, bins - 1), "int32"), bins)

    return Case(program, (Values((draw.job(2_000_000),)),), bins, has_gradient=False)


def per_sample_gradients(draw: Draw) -> Case:
    """The sum of the samples' clipped gradients, as in differentially private training."""

    def program(xp, w, x, y):
        def loss(weights, sample, target):
            return ((xp.tanh(sample @ weights[0] + weights[1]) @ weights[2] - target) ** 2).sum()

        gradients = xp.vmap(xp.grad(loss), (None, 0, 0))(w["network"], x, y)
        norms = xp.sqrt(sum((each * each).reshape((x.shape[0], -1)).sum(axis=1) for each in gradients))
        shares = 1 / xp.clip(norms, 1, None)
        return tuple(shares @ each.reshape((x.shape[0], -1)) for each in gradients)

    batch, inputs, hidden, outputs = draw.job(128), draw.near(200), draw.width(128), 10
    network = tuple(Values(shape, -0.1, 0.1) for shape in ((inputs, hidden), (hidden,), (hidden, outputs)))
    count = hidden * (inputs + 1 + outputs)
    samples = (Values((batch, inputs)), Values((batch, outputs)))
    return Case(program, samples, count, 7 * batch * count, {"network": network}, without=LOOPS)


def statistics(draw: Draw) -> Case:
    """A table's correlations, skewness and kurtosis, in float64."""

    def program(xp, w, table):
        scores = (table - table.mean(axis=0)) / table.std(axis=0, correction=0)
        return scores.T @ scores / table.shape[0], (scores**3).mean(axis=0), (scores**4).mean(axis=0)

    rows, columns = draw.job(30_000), draw.near(24)
    table = Values((rows, columns), 990, 1010, dtype="float64")
    return Case(program, (table,), columns * (columns + 2), 2 * rows * columns**2)


def hashing(draw: Draw) -> Case:
    """Each document's MinHash signature, from a multiply-and-shift hash of its words."""

    def program(xp, w, words):
        mixed = words[:, :, None] ^ w["seeds"][0]
        for factor in (0x7FEB352D, 0x2C1B3C6D):
            mixed = (mixed ^ ((mixed >> 15) & 0x1FFFF)) * factor
        return xp.amin(mixed & 0xFFFFFF, 1)

    documents, length, hashes = draw.job(500), draw.near(100), draw.width(64)
    words, seeds = (Values(shape, 0, 2**31, whole=True, dtype="int32") for shape in ((documents, length), (hashes,)))
    weights = {"seeds": (seeds,)}
    return Case(program, (words,), documents * hashes, 0, weights, has_gradient=False)


def nearest_neighbours(draw: Draw) -> Case:
    def program(xp, w, queries, points):
        return xp.topk(2 * queries @ points.T - (points * points).sum(axis=1), 10)[0]

    queries, points, width = draw.near(100), draw.job(20_000), draw.width(64)
    inputs = Values((queries, width)), Values((points, width))
    return Case(program, inputs, 10 * queries, 2 * queries * points * width)


def graph_convolution(draw: Draw) -> Case:
    """Two rounds in which each node takes the mean of its neighbours' messages."""

    def program(xp, w, x, senders, receivers):
        nodes = x.shape[0]
        degrees = xp.clip(xp.segment_sum(xp.zeros(senders.shape) + 1, receivers, nodes), 1, None)
        for name in ("first", "second"):
            x = xp.relu(x + xp.segment_sum(xp.linear(x, *w[name])[senders], receivers, nodes) / degrees[:, None])
        return x

    nodes, width = draw.job(10_000), draw.width(64)
    weights = {name: linear_layer(width, width) for name in ("first", "second")}
    inputs = (Values((nodes, width)), *[labels(nodes, 8 * nodes)] * 2)
    # Exported to ONNX, this no longer gives PyTorch's answer.
    return Case(program, inputs, nodes * width, 4 * nodes * width**2, weights, without=("onnxruntime",))


def game_of_life(draw: Draw) -> Case:
    steps = 20

    def program(xp, w, board):
        def step(cells, _):
            column = cells + xp.roll(cells, 1, 0) + xp.roll(cells, -1, 0)
            around = column + xp.roll(column, 1, 1) + xp.roll(column, -1, 1) - cells
            return xp.astype((around == 3) | ((around == 2) & (cells == 1)), "uint8"), None

        return xp.scan(step, board, None, steps)[0]

    shape = draw.job(700, axes=2), draw.job(700, axes=2)
    board = Values(shape, 0, 2, whole=True, dtype="uint8")
    return Case(program, (board,), math.prod(shape) // 4, has_gradient=False, without=LOOPS)


def spectrogram(draw: Draw) -> Case:
    """Log-mel features, with the Fourier transform as a strided convolution."""
    window, hop, bins, bands = 400, 160, 201, 80

    def program(xp, w, sound):
        parts = xp.conv1d(sound[:, None], w["fourier"][0], stride=hop)
        return xp.log(w["mel"][0] @ (parts[:, :bins] ** 2 + parts[:, bins:] ** 2) + 1e-6)

    samples = draw.job(160_000)
    frames = (samples - window) // hop + 1
    weights = {"fourier": (Values((2 * bins, 1, window)),), "mel": (Values((bands, bins), 0, 0.1),)}
    return Case(program, (Values((2, samples)),), 2 * bands * frames, 4 * frames * bins * (2 * window + bands), weights)


def gaussian_mixture(draw: Draw) -> Case:
    """A step of expectation and maximisation, with diagonal covariances."""

    def program(xp, w, points, means, variances):
        distances = ((points[:, None] - means) ** 2 / variances + xp.log(variances)).sum(axis=2)
        shares = xp.softmax(-0.5 * distances, -1)
        counts = shares.sum(axis=0)[:, None]
        means = shares.T @ points / counts
        return means, shares.T @ (points * points) / counts - means**2

    points, classes, width = draw.job(30_000), draw.near(12), draw.near(8)
    inputs = Values((points, width)), Values((classes, width)), Values((classes, width), 0.3, 1)
    return Case(program, inputs, 2 * classes * width, 8 * points * classes * width)


def hidden_markov(draw: Draw) -> Case:
    """The forward algorithm, in logarithms."""

    def program(xp, w, emissions):
        def step(belief, emitted):
            return xp.logsumexp(belief[:, :, None] + w["moves"][0], 1) + emitted, None

        return xp.logsumexp(xp.scan(step, emissions[0], emissions[1:])[0], 1)

    steps, batch, states = draw.job(200), draw.near(8), draw.near(40)
    weights = {"moves": (Values((states, states), -6, -2),)}
    return Case(program, (Values((steps, batch, states), -1, 0),), batch, 0, weights, without=LOOPS)


def conjugate_gradients(draw: Draw) -> Case:
    """A screened Poisson equation on a grid."""
    steps = 20

    def program(xp, w, source):
        def step(state, _):
            x, residual, direction, error = state
            edged = xp.pad(direction, (1, 1, 1, 1))
            moved = 4.1 * direction - edged[:-2, 1:-1] - edged[2:, 1:-1] - edged[1:-1, :-2] - edged[1:-1, 2:]
            length = error / (direction * moved).sum()
            residual = residual - length * moved
            new_error = (residual * residual).sum()
            return (x + length * direction, residual, residual + new_error / error * direction, new_error), None

        return xp.scan(step, (0 * source, source, source, (source * source).sum()), None, steps)[0][0]

    shape = draw.job(300, axes=2), draw.job(300, axes=2)
    return Case(program, (Values(shape),), math.prod(shape), 15 * steps * math.prod(shape), without=LOOPS)


def volume_rendering(draw: Draw) -> Case:
    """A small radiance field: positional encoding, a network, and compositing along each ray."""

    def program(xp, w, origins, directions):
        depths, frequencies = w["grids"]
        points = origins[:, None] + depths[:, None] * directions[:, None]
        angles = (points[..., None] * frequencies).reshape((*points.shape[:2], -1))
        hidden = xp.relu(xp.linear(xp.concat([xp.sin(angles), xp.cos(angles)], 2), *w["first"]))
        field = xp.linear(xp.relu(xp.linear(hidden, *w["second"])), *w["head"])
        density = 0.1 * xp.exp(field[..., 0])
        light = xp.exp(density - xp.cumsum(density, 1)) * (1 - xp.exp(-density))
        return (light[..., None] * xp.sigmoid(field[..., 1:])).sum(axis=1)

    rays, samples, octaves, hidden = draw.job(1000), draw.near(48), 6, 64
    weights = {"first": linear_layer(6 * octaves, hidden), "second": linear_layer(hidden, hidden)}
    weights |= {"head": linear_layer(hidden, 4), "grids": (Values((samples,), 0, 2), Values((octaves,), 1, 30))}
    operations = 2 * rays * samples * hidden * (6 * octaves + hidden + 4)
    return Case(program, (Values((rays, 3)),) * 2, 3 * rays, operations, weights)


PROGRAMS = (
    *(lstm, unet, mobilenet, sparse_embedding, kalman, runge_kutta, monte_carlo, resize, histogram),
    *(per_sample_gradients, statistics, hashing, nearest_neighbours, graph_convolution, game_of_life, spectrogram),
    *(gaussian_mixture, hidden_markov, conjugate_gradients, volume_rendering),
)
