"""Named dimensions, shape arithmetic, and shapes that depend on data."""

import numpy as np
import pytest

import jitgrad as jg
from jitgrad.engine import statistics
from tests.onnx.models import check, floats, load, parsed

ENCODER = """(int64[batch, length] ids) => (float[batch, length, 8] y)
    <int64 zero = {0}, int64 one = {1}, int64[1] first = {0}, int64[1] second = {1}, int64[2] heads = {2, -1},
     int64[3] flat = {0, 0, -1}, int64 unknown = {-1}, int64[2] keep = {-1, 1}> {
    shape = Shape(ids)
    length = Gather(shape, one)
    end = Unsqueeze(length, first)
    numbers = Slice(table, first, end, second)
    wish = Mul(shape, keep)
    open = Less(wish, zero)
    target = Where(open, one, wish)
    spread = Expand(numbers, target)
    places = Range(zero, length, one)
    words = Gather(embedding, ids)
    one_way = Gather(embedding, spread)
    other_way = Gather(embedding, places)
    x = Sum(words, one_way, other_way)
    split = Concat<axis = 0>(shape, heads)
    by_head = Reshape(x, split)
    weights = Softmax<axis = 1>(by_head)
    merged = Reshape(weights, flat)
    count = Cast<to = 1>(length)
    root = Sqrt(count)
    y = Div(merged, root) }"""


def test_a_new_length_neither_traces_nor_compiles(traces):
    proto = parsed(ENCODER, table=np.arange(20)[None], embedding=floats(50, 8))
    model = load(proto)
    check(proto, model, np.ones((2, 3), np.int64))
    compiled = statistics.functions_compiled
    for shape in ((1, 1), (3, 20), (1, 7)):
        check(proto, model, np.random.default_rng(0).integers(0, 50, shape))
    assert len(traces) == 1 and statistics.functions_compiled == compiled
    with pytest.raises(ValueError, match="do not broadcast"):
        model(np.ones((1, 21), np.int64))


def test_dimensions_of_other_names_that_agree(traces):
    proto = parsed("""(float[b, past] old, float[b, n] new, float[c, total] mask) => (float[b, total] y) {
        all = Concat<axis = 1>(old, new)
        y = Mul(all, mask) }""")
    model = load(proto)
    for past, new in ((3, 1), (4, 1), (9, 5)):
        check(proto, model, floats(2, past), floats(2, new), floats(2, past + new))
    assert len(traces) == 1
    for shapes in (((2, 0), (2, 3), (2, 3)), ((2, 4), (2, 3), (1, 7)), ((1, 4), (1, 3), (5, 1))):
        check(proto, model, *(floats(*shape) for shape in shapes))


@pytest.mark.parametrize(
    "cut", [(1, 2**63 - 1, 1), (-3, -1, 1), (2, 5, 2), (-1, -(2**63), -1), (5, 1, -2), (-4, 2**31 - 1, 3), (9, 2, 1)]
)
def test_slices_of_a_dynamic_axis(cut):
    settings = {name: np.array([value]) for name, value in zip("abcd", (*cut[:2], 0, cut[2]), strict=True)}
    model = load(parsed("(float[n] x) => (float[m] y) { y = Slice(x, a, b, c, d) }", **settings))
    for length in (7, 1, 2, 3, 4, 5, 12, 0):
        assert model(x := floats(length))["y"].tolist() == x[slice(*cut)].tolist()


def test_a_shape_that_is_no_polynomial_is_specialised():
    proto = parsed("""(float[n] x) => (float[m, m] y) <int64[1] two = {2}> {
        shape = Shape(x)
        count = Cast<to = 1>(shape)
        root = Sqrt(count)
        side = Cast<to = 7>(root)
        square = Tile(side, two)
        y = Reshape(x, square) }""")
    model = load(proto)
    for length in (4, 9, 4):
        check(proto, model, floats(length))


def test_an_image_of_any_size():
    proto = parsed(
        """(float[b, 2, h, w] x) => (float[b, 3, p, q] y) {
        features = Conv<auto_pad = "SAME_UPPER", strides = [2, 2]>(x, filters)
        y = Resize<mode = "linear">(features, , scales) }""",
        filters=floats(3, 2, 3, 3),
        scales=np.array([1, 1, 2, 1.5], np.float32),
    )
    model = load(proto)
    assert list(model.weights) == ["filters"]
    for shape in ((1, 2, 8, 8), (2, 2, 7, 12)):
        check(proto, model, floats(*shape))


def test_a_signal_of_any_length(traces):
    proto = parsed(
        """(float[1, 2, n] x) => (float[1, 2, m] y) {
        a = Conv<strides = [2]>(x, wide)
        b = Conv<strides = [2]>(a, wide)
        y = Conv<strides = [2]>(b, narrow) }""",
        wide=floats(2, 2, 3),
        narrow=floats(2, 2, 2),
    )
    model = load(proto)
    for length in (40, 11, 77):
        check(proto, model, floats(1, 2, length))
    assert len(traces) == 1
    with pytest.raises(ValueError, match="a window that spans 2 does not fit"):
        model(floats(1, 2, 10))


def test_a_scale_keeps_a_length_dynamic(traces):
    text = '(float[1, 1, n] x) => (float[1, 1, m] y) { y = Resize<mode = "linear">(x, , scales) }'
    model = load(proto := parsed(text, scales=np.array([1, 1, 1 / 3], np.float32)))
    for length in (9, 31, 200):
        check(proto, model, floats(1, 1, length))
    assert len(traces) == 1


def test_a_shape_that_is_an_input(traces):
    proto = parsed("(float[n] x, int64[2] shape) => (float[a, b] y) { e = Exp(x) y = Reshape(e, shape) }")
    model = load(proto)
    for length, shape in ((6, [2, -1]), (6, [3, 2]), (10, [2, -1])):
        check(proto, model, floats(length), np.array(shape))
    assert len(traces) == 3
    with pytest.raises(jg.TracingError, match="the Reshape node 'y' makes a shape that depends on the values"):
        jg.jit(model)(floats(6), np.array([2, 3]))


SELECTING = """(float[n] x) => (float[m] y, float[m] z) <float zero = {0}, int64[1] flat = {-1}> {
    noise = RandomUniformLike<low = -1.0>(x)
    moved = Add(x, noise)
    positive = Greater(moved, zero)
    places = NonZero(positive)
    vector = Reshape(places, flat)
    y = Gather(moved, vector)
    z = Gather(x, vector) }"""


def test_a_length_that_depends_on_data_is_a_run_time_extent(traces):
    model = load(parsed(SELECTING))
    for length in (20, 31, 77):
        y, z = (each.numpy() for each in model(floats(length)).values())
        assert 0 < len(y) < length and (y > 0).all() and (abs(y - z) <= 1).all()
    assert len(traces) == 2
    assert model(np.full(5, -9, np.float32))["y"].shape == (0,)


def test_a_gradient_through_a_selection():
    model, x = load(parsed(SELECTING)), jg.Tensor([-5.0, 5.0, 7.0, -3.0], requires_grad=True)
    (model(x)["y"] * 2).sum().backward()
    assert x.grad.tolist() == [0, 2, 2, 0]


def test_inside_a_function_with_dynamic_axes(traces):
    proto = parsed(ENCODER, table=np.arange(20)[None], embedding=floats(50, 8))
    model = load(proto)
    total = jg.jit(lambda ids: model(ids)["y"].sum(), dynamic_axes={"ids": [0, 1]})
    for batch, length in ((2, 4), (3, 9)):
        assert total(np.ones((batch, length), np.int64)).item() == pytest.approx(batch * 8 / length**0.5)
    assert len(traces) == 1
