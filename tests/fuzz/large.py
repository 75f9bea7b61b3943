"""Takes a seed. Gives and checks a program of some size: a loop, a run of indexing, attention, products or a stencil.

The other fuzzer's tensors are too small for the rules that share work among threads or keep it in a cache.
"""

import random
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

import jitgrad as jg

STEP = 1e-6
"""Of finite differences in float64."""


def _scan(f, state, xs, reverse=False):
    steps = sorted(range(len(xs)), reverse=reverse)
    rows = {}
    for step in steps:
        state, rows[step] = f(state, xs[step])
    return state, np.stack([rows[step] for step in sorted(steps)])


def _while_loop(condition, body, state):
    while condition(state):
        state = body(state)
    return state


def _index_add(x, axis, index, source):
    np.add.at(np.moveaxis(x := x.copy(), axis, 0), index, np.moveaxis(source, axis, 0))
    return x


def _softmax(x, axis):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def _put(x, key, value):
    x = x.copy() if isinstance(x, np.ndarray) else jg.asarray(x, copy=True)
    x[key] = value
    return x


NUMPY = SimpleNamespace(
    **vars(np)
    | {
        "scan": _scan,
        "while_loop": _while_loop,
        "cond": lambda holds, first, second, *operands: (first if holds else second)(*operands),
        "index_add": _index_add,
        "segment_sum": lambda x, ids, count: _index_add(np.zeros((count, *x.shape[1:]), x.dtype), 0, ids, x),
        "softmax": _softmax,
    }
)


@dataclass
class Case:
    """`shapes` has a letter for each axis of each input. An input in `limits` holds indices into such an axis."""

    lines: list
    shapes: dict
    sizes: dict
    limits: dict
    dynamic: str = ""
    smooth: bool = True

    @property
    def source(self):
        return "\n    ".join([f"def program(xp, {', '.join(self.shapes)}):", *self.lines])

    def arrays(self, numbers, sizes):
        def array(name, shape):
            if name not in self.limits:
                return numbers.standard_normal(shape, np.float32)
            places = numbers.random(shape) ** numbers.choice([1, 1, 8]) * sizes[self.limits[name]]
            places = np.sort(places, -1) if numbers.random() < 0.3 else places
            return places.astype(np.int32 if len(self.source) % 2 else np.int64)

        return [array(name, [sizes[axis] for axis in axes]) for name, axes in self.shapes.items()]


APART = (
    "{a} @ w / 8",
    "{a} @ w.T / 8 + b",
    "{a} @ xp.tanh(w @ w / 8) / 8",
    "{a} * {b} + {c}",
    "{a} * xp.sin(b) - {b}",
    "{a} - xp.mean({b}, axis=1, keepdims=True)",
    "xp.softmax({a}, axis=1) + {b}",
    "xp.roll({a}, 1, axis=1) + xp.roll({a}, -1, axis=1)",
    "xp.flip({a}, axis=1) + {b}",
    "xp.cumulative_sum({a}, axis=1) / 8",
    "{a}[:, j] + {b}",
    "{a} + xp.sin(xp.astype(t, b.dtype))",
    "{a} + w[t % w.shape[0]]",
    "{a} + {b}[:, t % w.shape[0]][:, None]",
    "put({a}, (slice(None), t % w.shape[0]), {b}[:, 0])",
    "put({a}, (slice(None), slice(1, None)), {b}[:, :-1])",
    "xp.index_add({a}, 1, j, {b})",
    "xp.concat([{a}, {b}], axis=1)[:, 1::2]",
    "{a} * g[0]",
    "{a} + xs[0]",
    "{a} + w[i % w.shape[0]]",
)
MEETING = (
    "{a} - xp.mean({b}, axis=0)",
    "{a} + xp.mean({b})",
    "xp.roll({a}, 1, axis=0) + {b}",
    "xp.flip({a}, axis=0)",
    "{a}[i] + {b}",
    "{a} + {b}[0]",
    "{a} + {b}[-1, -1]",
    "xp.reshape({a}.T, {a}.shape)",
    "xp.reshape(xp.roll(xp.reshape({a}, (-1,)), 1), {a}.shape)",
    "xp.cumulative_sum({a}, axis=0) / 8",
    "put({a}, t % {a}.shape[0], {b}[0])",
    "put({a}, slice(1, None), {a}[:-1])",
    "xp.index_add({a}, 0, i, {b})",
    "{a} @ ({b}.T @ {c}) / 512",
    "xp.cond(t % 3 == 0, lambda v: v @ xp.sin(w) / 8, lambda v: v + b, {a})",
    "xp.scan(lambda v, r: (xp.tanh(v + r) / 2, v), {a}, w[:5])[0]",
)


def loop(choose):
    names, body = ["h", "c", "x"], []
    for number in range(choose.randint(1, 4)):
        form = choose.choice(MEETING if choose.random() < 0.2 else APART)
        value = form.format(a=choose.choice([*names[-2:], "h"]), b=choose.choice(names), c=choose.choice(names))
        body.append(f"    v{number} = {choose.choice(['xp.tanh', 'xp.sin', ''])}(({value}) / 4)")
        names.append(f"v{number}")
    last = f"xp.tanh({names[-1]} + x)"
    state = choose.choice([f"{last}, h", f"{last}, c", f"c, {last}", f"{last}, c / 2 + {choose.choice(names)} / 4"])
    shared = choose.choice(["g", "xp.cos(g + b)", "xp.cos(g + b)", "xp.flip(g)", "g / 2 + h[0]"])
    row = choose.choice(["{}", "{}", "{}.T", "xp.sum({}, axis=1)", "{}[:, ::2]", "g", "xp.sum({}, axis=0)"])
    lines = ["def step(state, x):", "    h, c, g, t = state", *body]
    lines.append(f"    return ({state}, {shared}, t + 1), {row.format(choose.choice(names))}")
    start = f"(h, {choose.choice(['c', 'h', 'h * 0'])}, b, i[0] * 0)"
    if counted := choose.random() < 0.85:
        lines += [
            f"(h, c, g, t), ys = xp.scan(step, {start}, xs, reverse={choose.random() < 0.3})",
            "return h, c, g, ys",
        ]
    else:
        lines.append(f"return xp.while_loop(lambda s: s[3] < j[0] % 6, lambda s: step(s, xs[0])[0], {start})")
    sizes = {"B": choose.choice([2, 3, 8, 31, 64, 66, 130, 257, 600]), "D": choose.choice([2, 7, 16, 33, 64, 100])}
    sizes["T"] = choose.choice([1, 2, 3, 8, 9, 17, 40, 65])
    shapes = {"h": "BD", "c": "BD", "xs": "TBD", "w": "DD", "b": "D", "i": "B", "j": "D"}
    return Case(lines, shapes, sizes, {"i": "B", "j": "D"}, choose.choice(["", "", "", "", "T", "B"]), counted)


TABLES = (
    "xp.index_add(t, 0, i, r)",
    "xp.index_add(t, 0, i, t[xp.flip(i)])",
    "xp.index_add(t.T, 1, i, r.T).T",
    "xp.index_add(t, 0, i[1::2], r[1::2] * 2)",
    "xp.index_add(t, 0, i - t.shape[0], r)",
    "xp.index_add(t, 1, j, xp.sin(t))",
    "xp.index_add(t[:, 1:], 0, i, r[:, :-1])[:, j % (t.shape[1] - 1)]",
    "xp.reshape(xp.index_add(xp.reshape(t, (-1,)), 0, i * t.shape[1] + j[0], r[:, 0]), t.shape)",
    "t + xp.segment_sum(r, i, t.shape[0])",
    "t + xp.segment_sum(r[:, 0], i, t.shape[0])[:, None]",
    "put(t, i, r)",
    "put(t, (i, slice(1, None)), r[:, :-1])",
    "put(t, (i, j[0]), r[:, 1])",
    "put(t, (slice(None), j), xp.flip(t, axis=1))",
    "put(t, i[0], t[i[-1]] + t[0])",
    "put(put(t, i[0], t[i[-1]]), i[-1], t[i[0]])",
    "put(t, i[:40], t[i[-40:]] * 2)",
    "put(t, slice(1, None), t[:-1])",
    "t[:, j] + t",
    "xp.roll(t, 3, axis=0) - xp.roll(t, -1, axis=1)",
)
ROWS = (
    "r + t[i]",
    "t[i][:, j]",
    "r * t[i, j[0]][:, None]",
    "r + t[xp.minimum(i + 1, t.shape[0] - 1)]",
    "r + xp.reshape(t, (-1,))[i][:, None]",
    "r + xp.reshape(t, (-1,))[-1 - i][:, None]",
    "xp.take_along_axis(r, (i[:, None] + j) % r.shape[1], axis=1)",
    "xp.where(i[:, None] % 2 == 0, t[i // 2], r)",
    "xp.cumulative_sum(r, axis=0) / 100",
    "xp.cumulative_sum(t[i], axis=1)",
    "r - xp.mean(t[i], axis=1, keepdims=True)",
    "r + xp.mean(t[i], axis=0)",
)


def indexing(choose):
    forms = [f"t = {form}" for form in TABLES] + [f"r = {form}" for form in ROWS]
    lines = [*choose.choices(forms, k=choose.randint(1, 3)), "return t, r"]
    sizes = {"D": choose.choice([2, 5, 16, 17, 32, 67, 130]), "N": choose.choice([3, 31, 1023, 1025, 2051, 9001])}
    sizes["V"] = choose.choice([2, 7, 33, 500, 4099, 12001])
    shapes = {"t": "VD", "r": "ND", "i": "N", "j": "D"}
    return Case(lines, shapes, sizes, {"i": "V", "j": "D"}, choose.choice(["", "", "", "N", "V", "D"]))


def attention(choose):
    scores = ["q @ k.mT / 8", "(q * 0.25) @ (k * 0.5).mT", "(q * b[0, 0]) @ k.mT / 8", "xp.tanh(q @ k.mT / 8) * 3"]
    rows, columns = "xp.arange(q.shape[2])[:, None]", "xp.arange(k.shape[2])"
    masks = [
        "s",
        "s + b[:, None, None]",
        f"xp.where({columns} <= {rows}, s, -xp.inf)",
        f"xp.where({columns} <= {rows} + (k.shape[2] - q.shape[2]), s, -1e4 * xp.ones_like(s))",
        f"xp.where({columns} >= {rows}, s, -30.0)",
        f"xp.where({columns} > {rows}, s, -xp.inf)",
        f"xp.where(abs({columns} - {rows}) < 20, s, -xp.inf)",
        f"xp.where({columns} <= n[:, None, None, None], s, -xp.inf)",
        f"xp.where({columns} < n[:, None, None, None], s, -xp.inf)",
        f"xp.where({columns} <= {rows}, s, 0.0)",
    ]
    axes = [choose.choice([-1] * 7 + [-2]) for _ in range(2)]
    written = f"(e := xp.exp(s - xp.max(s, axis={axes[0]}, keepdims=True))) / xp.sum(e, axis={axes[1]}, keepdims=True)"
    after = ["p", "p", "p", "xp.where(p != p, 0.0, p)", "xp.where(p != p, 1.0, p)", "p * b[:, None, None]"]
    lines = [f"s = {choose.choice(scores)}", f"s = {(mask := choose.choice(masks))}"]
    lines += [f"p = {choose.choice([f'xp.softmax(s, axis={axes[0]})', written])}", f"p = {choose.choice(after)}"]
    lines.append(choose.choice(["return p @ v,"] * 4 + ["return p @ v, p", "return p.mT @ q,", "return p @ v + q, s"]))
    sizes = {"B": choose.choice([1, 2, 3]), "H": choose.choice([1, 2, 5]), "D": choose.choice([8, 24, 32, 64])}
    sizes |= {axis: choose.choice([1, 2, 17, 63, 64, 129, 257, 300, 520]) for axis in "LS"}
    keys = choose.choice("LLS")
    shapes = {"q": "BHLD", "k": f"BH{keys}D", "v": f"BH{keys}D", "b": f"B{keys}", "n": "B"}
    return Case(lines, shapes, sizes, {"n": keys}, choose.choice(["", "L", "LS", "BLS", "S"]), "inf" not in mask)


def products(choose):
    narrow = choose.choice(["{}", "xp.astype(xp.astype({}, xp.float16), x.dtype)"])
    w, u = narrow.format("w"), narrow.format("u")
    first = [f"x @ {w}", f"x @ {u}.T", f"({u} @ x.T).T", f"x[:, 1:] @ {w}[1:]", f"(x[0] @ {w})[None]"]
    first += [f"xp.softmax(x, axis=1) @ {w}", f"(x / xp.sqrt(xp.mean(x * x, axis=1, keepdims=True))) @ {u}.T"]
    first += [f"xp.concat([x @ {w}, x @ {u}.T], axis=1)[:, ::2]", f"x @ ({w} * b)", f"xp.flip(x, axis=1) @ {w}"]
    second = ["y", "y + b", f"xp.tanh(y / 32) @ {u}", f"y @ {w}.T + x", "xp.softmax(y / 32, axis=1)", "y.T @ y"]
    lines = [f"y = {choose.choice(first)}", f"return {choose.choice(second)},"]
    sizes = {"M": choose.choice([1, 1, 2, 3, 5, 8, 9, 17, 70])}
    sizes |= {axis: choose.choice([3, 64, 97, 255, 577, 1030, 1536]) for axis in "KN"}
    shapes = {"x": "MK", "w": "KN", "u": "NK", "b": "N"}
    return Case(lines, shapes, sizes, {}, choose.choice(["", "", "M", "K", "N"]), narrow == "{}")


GRIDS = (
    "(xp.roll({a}, 1, axis=0) + xp.roll({b}, -1, axis=1)) / 2",
    "put({a}, (slice(1, -1), slice(1, -1)), ({b}[:-2, 1:-1] + {b}[2:, 1:-1] + {b}[1:-1, 2:]) / 3)",
    "xp.concat([{a}[:1], ({a}[2:] + {a}[:-2]) / 2, {b}[-1:]])",
    "put({a}, slice(1, None, 2), {b}[:-1:2])",
    "put({a}, 0, {b}[-1])",
    "put({a}, (slice(None), -1), {a}[:, 0])",
    "xp.softmax({a} @ {b}.T / 64, axis=1) @ {a}",
    "xp.tanh({a} @ w / 16) @ w.T / 32",
    "{a} / xp.sqrt(xp.mean({b} * {b}, axis=1, keepdims=True) + 1)",
    "xp.exp({a} / 4) / xp.sum(xp.exp({a} / 4), axis=1, keepdims=True) + {b} / 2",
    "xp.exp({a} / 8)",
    "xp.flip({a})",
    "({a} - xp.mean({b}, axis=0)) / 2",
    "{a}",
    "xp.cond(r > 0, lambda v: xp.roll(v, 1, axis=1), lambda v: v / 2, {a})",
    "xp.scan(lambda v, r: ((xp.roll(v, 1, axis=0) + {b}) / 2 + r, r), {a}, rs[:3])[0]",
)


def grids(choose):
    def line():
        first, second = choose.sample("uv", 2)
        value = choose.choice(GRIDS).format(a=choose.choice("uv"), b=choose.choice("uv"))
        return f"    {first}, {second} = {value}, {choose.choice([second, second, first])}"

    row = choose.choice(["r", "xp.mean(u)", "v[0]", "xp.sum(u, axis=1)"])
    lines = ["def step(state, r):", "    u, v = state", *(line() for _ in range(choose.randint(1, 4)))]
    lines += [f"    return (u, v), {row}", "(u, v), ys = xp.scan(step, (u, v), rs)", "return u, v, ys"]
    lines[-2] = choose.choice([lines[-2], lines[-2], "(u, v), ys = step((u, v), rs[0])"])
    sizes = dict(zip("HW", choose.choice([(32, 32), (33, 47), (1024, 64), (701, 40), (600, 515)]), strict=True))
    sizes |= {"T": choose.choice([1, 2, 3, 4, 5]), "F": choose.choice([64, 512])}
    return Case(lines, {"u": "HW", "v": "HW", "w": "WF", "rs": "T"}, sizes, {}, choose.choice(["", "", "", "H", "T"]))


KINDS = (loop, indexing, attention, products, grids)


def _assert_near(found, wanted):
    assert found.shape == wanted.shape
    np.testing.assert_allclose(found, wanted, rtol=0, atol=2e-4 * np.abs(wanted[np.isfinite(wanted)]).max(initial=1))


def _check(case, choose, numbers):
    namespace = {"put": _put}
    exec(case.source, namespace)
    floats = [place for place, name in enumerate(case.shapes) if name not in case.limits]
    sloped, updates = case.smooth and choose.random() < 0.3, choose.random() < 0.5

    def loss(xp, *inputs):
        return sum(xp.sum(xp.sin(each / 64 + 1)) for each in namespace["program"](xp, *inputs))

    def function(*inputs):
        """Results may take the place of the inputs that are like them."""
        results = jg.grad(lambda *x: loss(jg, *x), floats)(*inputs) if sloped else namespace["program"](jg, *inputs)
        results, free = [jg.asarray(each, copy=True) for each in results], [*floats] if updates else []
        for number, result in enumerate(results):
            if (place := next((n for n in free if inputs[n].shape == result.shape), None)) is not None:
                free.remove(place)
                inputs[place].assign(result)
                results[number] = place
        return results

    def run(arrays):
        inputs = [*map(jg.Tensor, arrays)]
        return [(inputs[each] if isinstance(each, int) else each).numpy() for each in jitted(*inputs)]

    axes = [{n: axis for n, axis in enumerate(shape) if axis in case.dynamic} for shape in case.shapes.values()]
    jitted = jg.jit(function, dynamic_axes={place: each for place, each in enumerate(axes) if each})
    for call in range(4 if case.dynamic else 1):
        sizes = case.sizes | {axis: choose.randint(2, choose.choice([9, 70, 300])) for axis in case.dynamic if call}
        arrays = case.arrays(numbers, sizes)
        wide = [each.astype(np.float64) if each.dtype.kind == "f" else each for each in arrays]
        found, again = run(arrays), run(arrays)
        assert all(a.tobytes() == b.tobytes() for a, b in zip(found, again, strict=True)), "two calls differ"
        if not sloped:
            for each, wanted in zip(found, namespace["program"](NUMPY, *wide), strict=True):
                _assert_near(each, np.asarray(wanted))
        for place, gradient in zip(floats, found, strict=True) if sloped else ():
            way = numbers.standard_normal(gradient.shape)
            ends = [loss(NUMPY, *wide[:place], wide[place] + step * way, *wide[place + 1 :]) for step in (-STEP, STEP)]
            slack = 1e-3 * (np.linalg.norm(gradient) + 0.01) + 1e-9 * abs(ends[0])
            np.testing.assert_allclose((gradient * way).sum(), (ends[1] - ends[0]) / (2 * STEP), rtol=0, atol=slack)


def check_large(seed):
    """Raise at the first difference from NumPy, with a note that has the program."""
    choose = random.Random(seed)
    case = KINDS[seed % len(KINDS)](choose)
    try:
        with np.errstate(all="ignore"):
            _check(case, choose, np.random.default_rng(seed))
    except Exception as error:
        error.add_note(f"seed {seed}: {case.sizes}, of which {case.dynamic or 'none'} vary\n{case.source}")
        raise
