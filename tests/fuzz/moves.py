"""The steps of a random program. Each takes the program and one of its values, and adds lines or declines."""

import math

import numpy as np

from tests.fuzz.reference import HALVES, MATHS, stored

MOVES = {"plain": [], "wild": [], "smooth": []}


def move(*flavours, weight=1):
    def register(function):
        for flavour in flavours or MOVES:
            MOVES[flavour] += [function] * weight
        return function

    return register


def partner(p, x, dtype=None):
    """Something that broadcasts against `x`."""
    fitting = [y for y in p.pool if (y.rank, y.dtype) == (x.rank, dtype or x.dtype) and "rough" not in y.notes]
    fitting = [y for y in fitting if all(a == b or 1 in (a, b) for a, b in zip(x.shape, y.shape, strict=True))]
    fitting = [y for y in fitting if y is not x or p.random.random() < 0.2]
    if fitting and p.random.random() < 0.7:
        return p.random.choice(fitting)
    return p.new(tuple(n if p.random.random() < 0.7 else 1 for n in x.shape), dtype or x.dtype)


def scalar(p, x):
    if x.is_float and p.flavour == "wild":
        return p.random.choice(["0.0", "-0.0", "1", "-1", "2", "3", "0.5", "0.75", "inf", "nan"])
    return "True" if x.dtype == "bool" else str(p.random.choice([0, 1, 2, 3, 7, 8, 3 if x.dtype[0] == "u" else -1]))


def operands(p, x):
    return p.random.sample([x, scalar(p, x) if p.random.random() < 0.3 else partner(p, x)], 2)


def slices(p, x):
    def one(n):
        start, stop = sorted(p.random.randint(0, n) for _ in range(2))
        return p.random.choice([":", ":", ":", f"{start}:{stop + 1}", "::2", "::-1", "1:", "::-5"])

    key = [one(n) for n in x.shape]
    if p.flavour != "plain" and x.size and x.rank and p.random.random() < 0.3:
        axis = p.random.randrange(x.rank)
        key[axis] = str(p.random.randrange(-x.shape[axis], x.shape[axis]))
        key.insert(p.random.randint(0, x.rank), p.random.choice(["None", "..."]))
    return ", ".join(key) or "..."


def exact(p, *values, most=2**6):
    """Whether sums of these, or of their products, are the same in any order. NaN and infinity do not spoil that."""
    if p.flavour == "smooth" or not values[0].is_float:
        return True
    finite = [value.array[np.isfinite(value.array)] for value in values]
    return all((np.abs(array) <= most).all() and (array == np.rint(array)).all() for array in finite)


def finite(*values):
    return all(np.isfinite(value.array).all() for value in values)


def wide(x):
    """The dtype of a sum."""
    return x.dtype if x.is_float else "uint64" if x.dtype[0] == "u" else "int64"


def summed(p, x, expression):
    if p.flavour == "plain" or p.random.random() < 0.3:
        return p.let(f"jg.astype({expression}, {x.dtype!r})", x.dtype, "zeros")
    return p.let(expression, wide(x), "zeros")


@move(weight=3)
def arithmetic(p, x):
    a, b = operands(p, x)
    name = p.random.choice(["add", "multiply", "maximum", "minimum"] + ["subtract"] * (x.dtype != "bool"))
    if name == "multiply" and x.is_float and p.flavour == "wild":  # it may fuse into an add, so it must not round
        product = p.preview(f"jg.multiply({a}, {b}, dtype='longdouble')")
        if not np.array_equal(product, p.preview(f"jg.multiply({a}, {b})"), equal_nan=True):
            return
    p.let(f"jg.{name}({a}, {b})", x.dtype, *["zeros"] * name.startswith("m"))


@move("wild", weight=2)
def divide_or_shift(p, x):
    a, b = operands(p, x)
    names = ["divide"] if x.is_float else ["bitwise_and", "bitwise_or", "bitwise_xor"]
    if x.dtype != "bool":
        names += ["floor_divide", "remainder"] + ["bitwise_left_shift", "bitwise_right_shift"] * (not x.is_float)
    if not x.is_float or not any("zeros" in getattr(each, "notes", ()) for each in (a, b)):
        p.let(f"jg.{p.random.choice(names)}({a}, {b})", x.dtype)


@move("wild")
def mixed(p, x):
    y = partner(p, x, p.random.choice(p.dtypes))
    common = np.result_type(x.array, y.array).name
    if {x.dtype, y.dtype}.isdisjoint(HALVES) and x.is_float == y.is_float == ("float" in common):
        p.let(f"{x} + {y}", common)


@move("wild", weight=2)
def compare(p, x):
    a, b = operands(p, x)
    condition = f"{a} {p.random.choice(['<', '<=', '==', '!=', '>', '>='])} {b}"
    if p.random.random() < 0.5:
        p.let(condition, "bool")
    else:
        p.let(f"jg.where({condition}, {x}, {scalar(p, x)})", x.dtype)


@move("wild", weight=2)
def unary(p, x):
    names = ["abs", "negative", "sign", "floor", "ceil", "trunc", "round", "sqrt"] if x.is_float else ["bitwise_invert"]
    names += ["abs", "negative", "sign", "square"] * ("int" in x.dtype)
    name = p.random.choice([*names, "isnan", "isinf", "isfinite", "logical_not"])
    p.let(f"jg.{name}({x})", x.dtype if name in names else "bool")


@move("wild", weight=3)
def cast(p, x):
    dtype = p.random.choice(p.dtypes)
    if x.is_float and "int" in dtype:
        if (np.abs(x.array) < 2**31).all():
            p.let(f"jg.astype(jg.astype({x}, 'int32'), {dtype!r})", dtype)
    elif "int" in x.dtype and dtype not in ("bool", *HALVES) and np.dtype(dtype).itemsize == x.array.itemsize:
        p.let(f"jg.{p.random.choice(['astype', 'bitcast'])}({x}, {dtype!r})", dtype)
    else:
        p.let(f"jg.astype({x}, {dtype!r})", dtype)


@move()
def select(p, x):
    if x.dtype != "bool":
        condition = p.new(x.shape, x.dtype) if p.flavour == "smooth" else x
        choices = [f"jg.where({condition} > 0, {x}, {partner(p, x)})", f"jg.clip({x}, 1, 2)", f"jg.relu({x})"]
        p.let(
            p.random.choice(choices[: 1 if p.flavour == "smooth" and x.name not in p.inputs else 3]), x.dtype, "zeros"
        )


@move("plain")
def heavy(p, x):
    wave = f"jg.sin(jg.exp(jg.astype(jg.clip({x}, 0, 3), 'float32')))"
    p.let(f"jg.astype(jg.floor({wave} * 3 + 3), {x.dtype!r})", x.dtype, "zeros")


@move("wild", weight=2)
def maths(p, x):
    """Rounded to quarters, a result is exact again and can be used further, unless it lies near a boundary."""
    if x.is_float and "zeros" not in x.notes:
        expression = f"jg.{p.random.choice(MATHS)}({x})"
        with np.errstate(all="ignore"):
            low, high = (np.rint(stored(p.preview(expression) * each, x.dtype) * 4) for each in (0.99999, 1.00001))
        if x.dtype not in HALVES and np.array_equal(low, high, equal_nan=True):
            p.let(f"jg.round({expression} * 4)", x.dtype)
        else:
            p.let(expression, x.dtype, "rough")


@move("smooth", weight=3)
def curve(p, x):
    choices = [f"jg.{name}({x})" for name in ("tanh", "sin", "cos", "atan", "erf", "asinh")]
    choices += [f"jg.{name}({x} * {x} + 1)" for name in ("log", "rsqrt", "sqrt")] + [f"{partner(p, x)} / ({x}**2 + 1)"]
    if x.size and x.rank:
        choices += [f"jg.{name}({x}, axis={p.random.randrange(x.rank)})" for name in ("softmax", "mean", "var")]
    if np.abs(x.array).max(initial=0) < 10:
        p.let(p.random.choice(choices), x.dtype)


@move()
def permute(p, x):
    p.let(f"jg.permute_dims({x}, {tuple(p.random.sample(range(x.rank), x.rank))})", x.dtype)


@move()
def reshape(p, x):
    size, shape = x.size, []
    for _ in range(p.random.randint(0, 3) if size else 0):
        shape.append(p.random.choice([n for n in range(1, min(size, 400) + 1) if size % n == 0]))
        size //= shape[-1]
    p.let(f"jg.reshape({x}, {(*shape, size)})", x.dtype)


@move()
def cut(p, x):
    p.let(f"{x}[{slices(p, x)}]", x.dtype)


@move()
def pad(p, x):
    if x.rank:
        widths = [p.random.choice([(0, 0), (1, 1), (2, 0), (0, 3)]) for _ in x.shape]
        modes = [repr(mode) for mode in ("edge", "reflect", "wrap") if x.size] + [f"constant_values={scalar(p, x)}"]
        p.let(f"jg.pad({x}, {widths}, {p.random.choice(modes + [repr('constant')] * 3)})", x.dtype)


@move()
def stencil(p, x):
    if x.rank and x.dtype not in ("bool", *HALVES):
        axis, inner = p.random.randrange(x.rank), ["1:-1"] * x.rank
        sides = [f"jg.pad({x}, 1)[{', '.join([*inner[:axis], side, *inner[axis + 1 :]])}]" for side in ("2:", ":-2")]
        p.let(f"{sides[0]} + {sides[1]} - {x}", x.dtype)


@move(weight=2)
def repeat(p, x):
    if x.rank:
        axis, count = p.random.randrange(x.rank), p.random.randint(2, 3)
        parts = ", ".join([x.name, f"jg.flip({x})", x.name][:count])
        joins = [f"jg.{name}([{parts}], axis={axis})" for name in ("concat", "concat", "stack")]
        others = [f"jg.{name}({x}, {count}, axis={axis})" for name in ("roll", "repeat")] + [f"jg.tile({x}, (2, 1))"]
        if x.rank < 5:
            p.let(p.random.choice(joins + others + [f"jg.tril({x}, k=1)"] * (x.rank > 1)), x.dtype)


@move(weight=2)
def reduce(p, x, keepdims=False):
    axes = tuple(p.random.sample(range(x.rank), p.random.randint(min(x.rank, 1), x.rank)))
    keepdims = keepdims or p.flavour == "plain" or p.random.random() < 0.5
    names = ["sum", "sum"] + ["max", "min"] * bool(x.size) + ["any", "all", "prod"] * (p.flavour == "wild")
    name = p.random.choice(names)
    expression = f"jg.{name}({x}, axis={axes}, keepdims={keepdims})"
    if name not in ("sum", "prod"):
        return p.let(expression, x.dtype if name in ("max", "min") else "bool", "zeros")
    if exact(p, x, most=1 if name == "prod" else 2**23 // max(x.size, 1)):
        return summed(p, x, expression)


@move()
def centre(p, x):
    if (total := reduce(p, x, keepdims=True)) and total.dtype == x.dtype != "bool":
        p.let(f"{x} - {total}", x.dtype)


@move("plain", "wild")
def place_of_extreme(p, x):
    if x.size and x.rank:
        place = f"jg.{p.random.choice(['argmax', 'argmin'])}({x}, axis={p.random.randrange(x.rank)}, keepdims=True)"
        p.let(f"jg.astype({place}, {x.dtype!r})", x.dtype)


@move()
def running_sum(p, x):
    if x.rank and exact(p, x, most=2**23 // max(x.size, 1)):
        summed(p, x, f"jg.cumulative_sum({x}, axis={p.random.randrange(x.rank)})")


@move(weight=2)
def matmul(p, x):
    if x.rank < 2 or x.size * max(other := p.random.choice(p.extents), x.shape[-1]) > 60 * p.most:
        return
    batch = x.shape[:-2] if p.random.random() < 0.3 else ()
    form = p.random.choice(["{x} @ {y}", "{x} @ {y}.mT", "{x}.mT @ {y}"])
    extents = (other, x.shape[-1]) if form.endswith("mT") else (x.shape[-1], other)
    y = x if ".mT @" in form else p.new((*batch, *extents), x.dtype)
    if exact(p, x, y, most=math.isqrt(2**23 // max(*x.shape[-2:], 1))) and finite(x, y):
        p.let(form.format(x=x, y=y), x.dtype, "zeros")


@move()
def convolve(p, x):
    if x.rank in (3, 4) and x.is_float and 0 < x.size < p.most // 2:
        channels, taps, stride = x.shape[-3], p.random.choice([1, 2, 3]), p.random.choice([1, 1, 2])
        groups = p.random.choice([1, 1, channels])
        outputs = channels if groups > 1 else p.random.choice([1, 5, 16, 40])
        weight = p.new((outputs, channels // groups, taps, taps), x.dtype)
        expression = f"F.conv2d({x}, {weight}, None, {stride}, {taps // 2}, 1, {groups})"
        if exact(p, x, weight, most=8) and finite(x, weight):  # Winograd's algorithm is not exact on whole numbers
            p.let(expression if p.flavour == "smooth" else f"jg.round({expression})", x.dtype, "zeros")


@move()
def take(p, x):
    if x.size and x.rank:
        axis = p.random.randrange(x.rank)
        places = p.new(p.shape(1), p.random.choice(["int64", "int32"]), (-x.shape[axis], x.shape[axis]))
        if x.size // x.shape[axis] * places.size <= p.most:
            forms = [f"jg.take({x}, {places}, axis={axis})", f"{x}[{':, ' * axis}{places}]"]
            p.let(p.random.choice(forms), x.dtype)


@move()
def scatter(p, x):
    if x.size and x.rank:
        axis, name = p.random.randrange(x.rank), p.random.choice(["scatter", "scatter_add"])
        places = p.new(x.shape, "int64", (0, min(x.shape[axis], p.random.choice([3, 10**6]))))
        values = p.new(x.shape, x.dtype)
        if name == "scatter" or exact(p, x, values):
            p.let(f"jg.{name}({x}, {places}, {values}, {axis})", x.dtype, "zeros")


@move("plain", "wild")
def mask_by_position(p, x):
    if x.size and x.rank:
        axis = p.random.randrange(x.rank)
        places = f"jg.reshape(jg.arange({x.shape[axis]}), {(-1, *(1,) * (x.rank - 1 - axis))})"
        wanted = p.new(tuple(p.random.choice([n, 1]) for n in x.shape), "int64", (-1, 5))
        p.let(f"jg.where({wanted} {p.random.choice(['==', '<'])} {places}, {x}, {scalar(p, x)})", x.dtype)


@move(weight=2)
def assign(p, x):
    if p.flavour != "wild" or p.random.random() < 0.3:
        x = p.let(f"{x}[...]", x.dtype) or x
    key = slices(p, x)
    values = [f"jg.flip({x}[{key}])", scalar(p, x), p.new(p.preview(f"{x}[{key}]").shape, x.dtype).name]
    p.write(x, f"[{key}] {p.random.choice(['=', '=', '+='])}", p.random.choice(values))


@move("wild", weight=2)
def update(p, x):
    if p.random.random() < 0.3:
        p.let(x.name, x.dtype)
    y = partner(p, x)
    if np.broadcast_shapes(x.shape, y.shape) == x.shape:
        p.write(x, " +=", p.random.choice([y.name, f"jg.flip({y})"]))
    elif x.dtype != "bool":
        p.write(x, f"[{x} > 1] =", scalar(p, x))


@move("wild", "smooth")
def order(p, x):
    if x.rank and x.dtype != "bool":
        axis = p.random.randrange(x.rank)
        if p.flavour == "wild" and p.random.random() < 0.5:
            p.let(f"jg.argsort({x}, axis={axis}, stable=True)", "int64")
        else:
            p.let(f"jg.sort({x}, axis={axis})", x.dtype, "zeros")


@move("wild")
def assign_at(p, x):
    if x.size and x.rank:
        axis = p.random.randrange(x.rank)
        key = f"{':, ' * axis}{p.new((p.random.choice([1, 3, 9]),), 'int64', (-x.shape[axis], x.shape[axis]))}"
        values = [scalar(p, x), p.new(p.preview(f"{x}[{key}]").shape, x.dtype).name, f"jg.flip({x}[{key}])"]
        p.write(x, f"[{key}] =", p.random.choice(values))


@move("wild", "smooth")
def pool(p, x):
    if x.rank in (3, 4) and x.is_float and x.size and min(x.shape[-2:]) > 1:
        taps, stride = p.random.choice([2, 3]), p.random.choice([1, 2])
        p.let(f"F.max_pool2d({x}, {taps}, {stride}, {taps - 2})", x.dtype, "zeros")
