"""Tensors on the GPU: on the card under `--device cuda`, and otherwise in the simulator."""

import copy
import gc
import pickle
from types import SimpleNamespace

import numpy as np
import pytest

import jitgrad as jg
import jitgrad.nn.functional as F
from jitgrad import Tensor, nn, optim
from jitgrad.errors import DeviceError
from jitgrad.gpu import loops
from tests.gpu import simulator
from tests.tensor.helpers import assert_close, compiling_at_most, values

pytestmark = [pytest.mark.usefixtures("card"), pytest.mark.cpu_only]  # so that "cuda" is never the default
simulated = pytest.mark.skipif("config.getoption('device') == 'cuda'", reason="counts the simulator's calls")
both_ways = pytest.mark.parametrize("run", [lambda function: function, jg.jit], ids=["eager", "jit"])
X, Y = values(4, 3), values(4, 3, seed=1)


def cuda(data, **settings):
    return Tensor(data, device="cuda", **settings)


def assert_on(device, tensor, expected):
    assert tensor.device == device
    assert_close(tensor, expected)
    assert tensor.device == device and tensor.__dlpack_device__()[0] == (2 if device == "cuda" else 1)


CREATIONS = {
    "data": lambda device: Tensor([[1.5, 2], [3, 4]], device=device),
    "scalar": lambda device: Tensor(2.5, device=device),
    "bfloat16": lambda device: Tensor(X, jg.bfloat16, device),
    "tensor": lambda device: Tensor(Tensor(X), device=device),
    "asarray": lambda device: jg.asarray(Tensor(X), device=device),
    "from_dlpack": lambda device: jg.from_dlpack(X, device=device),
    "zeros": lambda device: jg.zeros(2, 3, device=device),
    "empty": lambda device: jg.ones(0, 3, device=device),
    "arange": lambda device: jg.arange(5, device=device),
    "like": lambda device: jg.full_like(Tensor(X, device=device), 3),
    "unlike": lambda device: jg.ones_like(cuda(X), device=device),
    "randn": lambda device: jg.manual_seed(3) or Tensor.randn(5, 7, device=device),
    "randint": lambda device: jg.manual_seed(3) or Tensor.randint(0, 1000, (9,), device=device),
    "dropout": lambda device: jg.manual_seed(3) or F.dropout(Tensor(X, device=device), 0.5),
}


@both_ways
@pytest.mark.parametrize("name", CREATIONS)
def test_creation(name, run):
    on_cpu = CREATIONS[name]("cpu")
    assert on_cpu.device == "cpu"
    assert_on("cuda", run(CREATIONS[name])("cuda"), on_cpu.numpy())


@both_ways
def test_the_default_device(run):
    make = run(lambda array: (Tensor(X), jg.eye(2), jg.exp(array), jg.zeros_like(Tensor(X, device="cpu"))))
    with jg.options(device="cuda:0"):
        made = make(X)
        assert jg.__array_namespace_info__().default_device() == "cuda"
    assert [each.device for each in made] == ["cuda", "cuda", "cuda", "cpu"]
    assert [each.device for each in make(X)] == ["cpu"] * 4
    with pytest.raises(TypeError, match="runs where its tensors lie"):
        jg.jit(device="cuda")


@pytest.mark.parametrize("device", ["gpu", "cuda:1", 0])
def test_an_unknown_device(device):
    with pytest.raises(ValueError, match="unknown device"):
        Tensor(X, device=device)


@both_ways
def test_there_and_back(run):
    x = cuda(X)
    assert x.to("cuda") is x and "device='cuda'" in repr(x)
    there, back, same = run(lambda x, y: ((y + 1).to("cuda", jg.float64), (x * 2).to("cpu"), x.to("cpu")))(x, Tensor(Y))
    assert there.dtype is jg.float64
    assert_on("cuda", there, Y + 1)
    assert_on("cpu", back, X * 2)
    assert_on("cpu", same, X)


@both_ways
def test_host_data_and_scalars_follow_a_tensor(run):
    mix = run(lambda x, array, scale, lone: (x + array * 2)[[2, 0]] * scale + lone)
    for scale in (1.0, 2.0, 3.0):
        assert_on("cuda", mix(cuda(X), Y, scale, Tensor(Y).sum()), (X + Y * 2)[[2, 0]] * scale + Y.sum())


@both_ways
@pytest.mark.parametrize(
    ("name", "mix"),
    [
        ("add", lambda x, y: x + y),
        ("matmul", lambda x, y: y.T @ x),
        ("concat", lambda x, y: jg.concat([x, y])),
        ("linear", lambda x, y: F.linear(x, weight=y)),
        ("multiply", lambda x, y: x * jg.ones(3)),
        ("subtract", lambda x, y: y - x.sum()),
    ],
)
def test_two_devices_are_an_error(name, mix, run):
    with pytest.raises(DeviceError, match=rf"{name}: .*cuda.*cpu.*\.to\("):
        run(mix)(cuda(X), Tensor(Y))


@both_ways
def test_assignment_keeps_the_device(run):
    x, y, lone = cuda(X), Tensor(Y), Tensor(1.0)

    def swap():
        old = x * 1
        x.assign(y)
        y.assign(old)
        x[0] = 0
        lone.assign(lone + old.sum())

    run(swap)()
    assert_on("cuda", x, Y * [[0], [1], [1], [1]])
    assert_on("cpu", y, X)
    assert_on("cpu", lone, 1 + X.sum())


def test_a_value_is_fixed_although_memory_is_reused_while_work_is_queued():
    x, seen = cuda(X), []
    step = jg.jit(lambda: x.assign(x + 1) * 2)
    for _ in range(12):
        seen.append((x.detach(), step()))
    for number, (before, doubled) in enumerate(seen):
        np.testing.assert_allclose([before.numpy(), doubled.numpy()], [X + number, (X + number + 1) * 2], atol=1e-5)


@both_ways
def test_gradients_cross_devices(run):
    x, y, unused = Tensor(X, requires_grad=True), cuda(Y, requires_grad=True), cuda(Y, requires_grad=True)
    run(lambda: (((x * x).to("cuda") * y).to("cpu").sum() + unused.sum()).backward())()
    assert_on("cpu", x.grad, 2 * X * Y)
    assert_on("cuda", y.grad, X * X)
    assert_on("cuda", unused.grad, np.ones_like(Y))
    found = run(jg.grad(lambda x, y: (x.to("cuda") ** 2).sum(), (0, 1)))(Tensor(X), cuda(Y))
    assert_on("cpu", found[0], 2 * X)
    assert_on("cuda", found[1], 0 * Y)


def test_gradients_flow_through_a_jitted_call():
    weight = cuda(Y, requires_grad=True)
    jg.jit(lambda array, scale: (weight * array * scale).sum())(X, 2.0).backward()
    assert_on("cuda", weight.grad, 2 * X)


def test_a_jitted_function_follows_its_tensors_to_another_device():
    layer = nn.Linear(3, 2)
    forward, expected = jg.jit(lambda x: layer(x)), layer(Tensor(X)).numpy()
    double = jg.jit(lambda x: x * 2)
    for device in ("cpu", "cuda", "cpu", "cuda"):
        assert layer.to(device).weight.device == device
        assert_on(device, forward(X), expected)
        assert_on(device, double(Tensor(X, device=device)), X * 2)


def trainer(device, run, late=False):
    jg.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 8, bias=False), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 5))
    optimizer = optim.Adam((model if late else model.to(device)).parameters(), lr=0.01)
    model.to(device)

    def step(x, labels):
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(x), labels)).backward()
        optimizer.step()
        return loss

    return model, optimizer, run(step)


@both_ways
@pytest.mark.parametrize("late", [False, True], ids=["moved first", "moved after the optimizer was made"])
def test_training_matches_the_cpu(run, late):
    losses = {}
    for device in ("cpu", "cuda"):
        model, optimizer, step = trainer(device, run, late)
        losses[device] = [step(X + n, np.arange(4)).item() for n in range(6)]
        state = [each for entry in optimizer.state.values() for each in entry.values()]
        assert {each.device for each in (*model.state_dict().values(), *state)} == {device}
    np.testing.assert_allclose(losses["cuda"], losses["cpu"], rtol=1e-4)


def test_checkpoints_cross_devices():
    (model, optimizer, step), (other, other_optimizer, other_step) = trainer("cuda", jg.jit), trainer("cpu", jg.jit)
    step(X, np.arange(4))
    other.load_state_dict(model.state_dict())
    other_optimizer.load_state_dict(optimizer.state_dict())
    for each in (step, other_step):
        jg.manual_seed(1)
        each(Y, np.arange(4))
    assert_on("cpu", other[3].weight, model[3].weight.numpy())


@simulated
def test_a_training_step_is_one_copy_and_one_launch_and_never_waits():
    _, optimizer, step = trainer("cuda", jg.jit)
    for _ in range(8):
        step(X, np.arange(4))
    jg.synchronize("cuda")
    before = simulator.counts.copy()
    with compiling_at_most(0):
        for number in range(10):
            optimizer.param_groups[0]["lr"] = 0.01 / (number + 1)
            step(X, np.arange(4))
    calls = simulator.counts - before
    assert (calls["upload"], calls["cuGraphLaunch"], calls["wait"], calls["launch"]) == (10, 10, 0, 0)


def test_a_bad_label_is_raised_when_a_result_is_read_and_changes_no_weight():
    model, _, step = trainer("cuda", jg.jit)
    step(X, np.arange(4))
    before = model[3].weight.numpy()
    with pytest.raises(IndexError):
        step(X, np.arange(4) + 2).item()
    np.testing.assert_array_equal(model[3].weight.numpy(), before)
    assert np.isfinite(step(X, np.arange(4)).item())


def test_an_eager_index_error_is_raised_at_every_reading():
    picked = cuda(X)[cuda([7])]
    for _ in range(2):
        with pytest.raises(IndexError):
            picked.numpy()


def test_an_earlier_calls_index_error_does_not_repeat_a_write():
    x, at = cuda([0.0, 0.0]), cuda([1])
    jg.jit(lambda at: x[at + 5])(at)
    x += x[at] + 1
    with pytest.raises(IndexError):
        x.realize()
    assert x.tolist() == [1, 1]


@both_ways
def test_while_loop(run):
    def halve(x):
        return jg.while_loop(lambda s: s[1].max() > 0.01, lambda s: (s[0] + 1, s[1] / 2), (0, abs(x)))

    count, last = run(halve)(cuda(X))
    assert_on("cuda", last, abs(X) / 2 ** count.item())
    assert count.item() == halve(Tensor(X))[0].item()


def test_a_loop_stops_in_time_however_many_passes_the_last_call_made():
    count_up = jg.jit(lambda x, limit: jg.while_loop(lambda s: s[0] < limit, lambda s: (s[0] + 1, s[1] + 2), (0, x)))
    for limit in (100, 100, 3, 0, 700, 101):
        count, total = count_up(cuda([0, 1]), cuda(limit))
        assert (count.item(), total.tolist()) == (limit, [2 * limit, 2 * limit + 1])


@simulated
def test_a_loop_as_long_as_the_last_waits_once(monkeypatch):
    monkeypatch.setattr(loops, "MOST_SECONDS", 1e6)
    function, x = jg.jit(lambda x: jg.scan(lambda total, row: (total * row, None), x[0], x)[0]), cuda(values(100, 3))
    function(x).numpy()
    before = simulator.counts["wait"]
    function(x)
    assert simulator.counts["wait"] == before + 1


@pytest.mark.parametrize("length", [1, 37, 600])
@pytest.mark.parametrize("seconds", [0, 1e-3, 1e6])
def test_passes_that_share_a_test_are_all_made_and_no_more(monkeypatch, length, seconds):
    monkeypatch.setattr(loops, "MOST_SECONDS", seconds)
    table, places = np.arange(300, dtype=np.float32), np.arange(length * 300).reshape(length, 300) % 7

    @jg.jit
    def function(table, places):
        return jg.scan(lambda total, at: (total + table[at] + total[:1].sign(), total.max()), table + 1, places)[0]

    wanted = table + 1 + places.sum(0) + length
    for _ in range(3):
        assert_on("cuda", function(cuda(table), cuda(places)), wanted)
        with pytest.raises(IndexError):
            function(cuda(table), cuda(places + 300 * (np.arange(length) == length // 2)[:, None])).numpy()


@simulated
def test_a_counted_loop_is_seldom_tested(monkeypatch):
    tests = []
    monkeypatch.setattr(simulator, "_turn", lambda *words, turn=simulator._turn: tests.append(turn(*words)))
    monkeypatch.setattr(loops, "MOST_SECONDS", 1e6)
    function = jg.jit(lambda x: jg.scan(lambda total, row: (total.max() * row, None), x[0], x)[0])
    function(cuda(values(400, 300))).numpy()
    assert 0 < len(tests) < 100


def test_nested_loops_that_index():
    table = cuda(np.arange(6))

    def inner(state):
        count, total = state
        _, total = jg.while_loop(lambda s: s[0] < count, lambda s: (s[0] + 1, s[1] + table[s[0]]), (0, total))
        return count + 1, total

    triangle = jg.jit(lambda limit: table[jg.while_loop(lambda s: s[0] < limit, inner, (0, 0))[1]])
    assert [triangle(limit).item() for limit in (0, 3, 4)] == [0, 1, 4]
    for limit in (5, 10**9):  # after the loops, and in them
        with pytest.raises(IndexError):
            triangle(limit).item()


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_duplicate_stays_on_the_device(duplicate):
    assert_on("cuda", duplicate(cuda(X) + 1), X + 1)


@pytest.mark.parametrize("dtype", [jg.bool, jg.uint8, jg.int64, jg.float16, jg.bfloat16, jg.float64], ids=str)
@pytest.mark.parametrize("shape", [(), (0, 2), (4, 3)])
def test_dlpack_goes_round(dtype, shape):
    x = cuda(abs(values(*shape)) * 3).astype(dtype)
    foreign = SimpleNamespace(__dlpack__=x.__dlpack__, __dlpack_device__=x.__dlpack_device__)
    for device in (None, "cpu"):
        found = jg.from_dlpack(foreign, device=device)
        assert (found.dtype, found.device) == (dtype, device or "cuda")
        np.testing.assert_array_equal(found.numpy(), x.numpy(), strict=True)
    np.testing.assert_array_equal(np.from_dlpack(cuda(X), device="cpu"), X)


@pytest.mark.parametrize(
    "view", [lambda a: a, lambda a: a.T, lambda a: a[::-1, ::2], lambda a: a[1:, 1], lambda a: a[:0]]
)
def test_the_array_interface_takes_any_strides(view):
    x, wanted = cuda(X), view(X)
    address = x.__cuda_array_interface__["data"][0] + wanted.ctypes.data - X.ctypes.data
    interface = {"version": 3, "data": (address, False), "typestr": "<f4", "shape": wanted.shape}
    assert_on("cuda", Tensor(SimpleNamespace(__cuda_array_interface__=interface | {"strides": wanted.strides})), wanted)


def test_what_the_array_interface_shows_never_changes():
    x = cuda(X)
    shown = SimpleNamespace(__cuda_array_interface__=x.__cuda_array_interface__)
    for _ in range(3):
        x += 1
        x.realize()
    gc.collect()
    assert_close(Tensor(shown), X)
    assert not hasattr(Tensor(X), "__cuda_array_interface__")


@pytest.mark.needs_card
def test_pytorch():
    torch = pytest.importorskip("torch")
    with torch.cuda.stream(torch.cuda.Stream()):
        x, theirs = cuda(X) * 2, torch.tensor(Y, device="cuda") + 1
        assert torch.from_dlpack(x).data_ptr() == torch.as_tensor(x, device="cuda").data_ptr()
        assert_close(torch.from_dlpack(x).cpu(), X * 2)
        assert_on("cuda", jg.from_dlpack(theirs.T), Y.T + 1)
        assert_on("cuda", Tensor(theirs[1:, 1]), Y[1:, 1] + 1)
        assert torch.equal(torch.from_dlpack(jg.from_dlpack(theirs.bfloat16())), theirs.bfloat16())


@pytest.mark.needs_card
def test_cupy():
    cupy = pytest.importorskip("cupy")
    x = cuda(X) * 2
    assert cupy.from_dlpack(x).data.ptr == cupy.asarray(x).data.ptr
    assert_close(cupy.asarray(x).get(), X * 2)
    assert_on("cuda", jg.asarray(cupy.asarray(Y)[::-1]), Y[::-1])


def test_causal_attention_with_weights_builds_its_mask_on_the_card():
    layer, x = nn.MultiheadAttention(3, 1).to("cuda"), cuda(X)
    _, weights = layer(x, x, x, is_causal=True)
    assert weights.device == "cuda" and not np.triu(weights.numpy(), 1).any()
