"""A module's tree: what it lists, saves, loads and converts."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jitgrad as jg
from jitgrad import Tensor, nn, optim


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.ReLU())
        self.register_buffer("shift", Tensor(np.ones(2, np.float32)))
        self.register_buffer("scratch", Tensor([1, 2]), persistent=False)
        self.heads = nn.ModuleList([nn.Linear(4, 2, bias=False)])
        self.gain = nn.Parameter([2.0, 3.0])
        self.plain = Tensor([1.0], requires_grad=True)

    def forward(self, x):
        return self.heads[0](self.body(x)) * self.gain + self.shift


X = np.random.default_rng(0).standard_normal((5, 3), np.float32)


def arrays(module):
    return {name: tensor.numpy() for name, tensor in module.state_dict().items()}


def names(pairs):
    return [name for name, _ in pairs]


def test_members_are_listed_in_pytorchs_order():
    net = Net()
    linear, norm = ["body.0.weight", "body.0.bias"], ["body.1.weight", "body.1.bias"]
    statistics = ["body.1.running_mean", "body.1.running_var", "body.1.num_batches_tracked"]
    assert names(net.named_parameters()) == ["gain", *linear, *norm, "heads.0.weight"]
    assert names(net.named_parameters("net", recurse=False)) == ["net.gain"]
    assert names(net.named_buffers()) == ["shift", "scratch", *statistics]
    assert names(net.named_modules()) == ["", "body", "body.0", "body.1", "body.2", "heads", "heads.0"]
    assert list(net.children()) == [net.body, net.heads]
    assert list(net.state_dict()) == ["gain", "shift", *linear, *norm, *statistics, "heads.0.weight"]


def test_shared_members_are_trained_once_and_saved_under_each_name():
    shared = nn.Linear(2, 2, bias=False)
    model = nn.Sequential(shared, shared)
    assert len(model) == 2
    assert names(model.named_parameters()) == ["0.weight"]
    assert list(model.state_dict()) == ["0.weight", "1.weight"]


def test_listing_survives_a_reference_to_an_ancestor():
    net = Net()
    net.body[0].owner = net
    assert list(net.state_dict()) == list(Net().state_dict())


def test_members_can_be_replaced_and_removed():
    net = Net()
    net.shift, net.gain = Tensor([5.0, 6.0]), None
    del net.heads
    assert net.state_dict()["shift"].tolist() == [5, 6]
    assert not any(name.startswith(("gain", "heads")) for name in net.state_dict())


def test_mode_and_apply_reach_every_module():
    net, visited = Net(), []
    assert not any(module.training for module in net.eval().modules())
    assert all(module.training for module in net.train().modules())
    net.apply(visited.append)
    assert visited == [*net.body, net.body, *net.heads, net.heads, net]


def test_gradients_are_cleared_and_frozen():
    net = Net()
    net.body.requires_grad_(False)
    net(X).sum().backward()
    assert [name for name, each in net.named_parameters() if each.grad is not None] == ["gain", "heads.0.weight"]
    net.zero_grad(set_to_none=False)
    assert net.gain.grad.tolist() == [0, 0]
    net.zero_grad()
    assert net.gain.grad is None


@pytest.mark.parametrize("transform", [lambda function: function, jg.jit], ids=["eager", "jit"])
def test_a_state_dict_is_a_snapshot_that_restores_the_model(transform):
    jg.manual_seed(0)
    net = Net()
    optimizer = optim.SGD(net.parameters(), lr=0.01)

    @transform
    def step():
        optimizer.zero_grad()
        (loss := net(X).square().mean()).backward()
        optimizer.step()
        return loss

    step()
    saved, expected = net.state_dict(), arrays(net)
    losses = [step().item() for _ in range(3)]
    assert losses[2] < losses[0]
    for _ in range(2):
        assert net.load_state_dict(saved) == ([], [])
        assert_allclose([step().item() for _ in range(3)], losses, rtol=1e-6)
    for name, value in expected.items():
        assert_array_equal(saved[name].numpy(), value)


def test_arrays_load_in_the_dtypes_of_the_model():
    layer = nn.Linear(1, 2)
    weight = layer.weight
    layer.load_state_dict({"weight": np.array([[1.0], [2.0]]), "bias": [3, 4]})
    assert layer.weight is weight and weight.requires_grad
    assert (weight.dtype, weight.tolist(), layer.bias.tolist()) == (jg.float32, [[1], [2]], [3, 4])


def test_a_failed_load_names_every_fault_and_changes_nothing():
    layer = nn.Sequential(nn.Linear(2, 1), nn.Linear(1, 1, bias=False))
    before = layer[0].bias.tolist()
    with pytest.raises(RuntimeError, match=r"0.weight has shape \(1, 2\).*\(2,\).*missing keys '1.weight'.*'extra'"):
        layer.load_state_dict({"0.weight": np.zeros(2), "0.bias": np.zeros(1), "extra": 0})
    assert layer[0].bias.tolist() == before
    keys = layer.load_state_dict({"0.bias": np.zeros(1), "extra": 0}, strict=False)
    assert (keys.missing_keys, keys.unexpected_keys) == (["0.weight", "1.weight"], ["extra"])


def test_a_checkpoint_may_lack_the_batch_count():
    net = Net()
    assert net.load_state_dict({name: x for name, x in arrays(net).items() if "num_batches" not in name}) == ([], [])


def test_to_converts_floats_in_the_same_objects():
    net = Net()
    net(X).sum().backward()
    gain = net.gain
    assert net.to("cpu").to(jg.float64) is net
    assert net.gain is gain and gain.requires_grad and gain.tolist() == [2, 3]
    assert {gain.dtype, gain.grad.dtype, net.shift.dtype, net.body[1].running_var.dtype} == {jg.float64}
    assert net.scratch.dtype is jg.int64


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_is_independent(duplicate):
    net = Net()
    other = duplicate(net)
    assert names(other.named_parameters()) == names(net.named_parameters())
    nn.init.zeros_(other.gain)
    assert other.gain.requires_grad and net.gain.tolist() == [2, 3]


def test_jit_follows_changes_to_a_model():
    model = nn.Sequential(nn.Linear(3, 2), nn.Dropout(1.0))
    forward = jg.jit(model)
    assert not forward(X).numpy().any()
    model.eval()
    model[0].bias = nn.Parameter([1.0, -1.0])
    expected = X @ model[0].weight.numpy().T + [1, -1]
    assert_allclose(forward(X).numpy(), expected, atol=1e-6)
    model.append(nn.ReLU())
    assert_allclose(forward(X).numpy(), np.maximum(expected, 0), atol=1e-6)


def test_containers_act_as_lists():
    first, second, third = nn.ReLU(), nn.Tanh(), nn.Sigmoid()
    model = nn.Sequential({"a": first, "b": second})
    assert (model.a, model[-1], list(model[1:])) == (first, second, [second])
    model[0] = third
    assert list(model.named_children()) == [("a", third), ("b", second)]
    assert list(nn.Sequential(first, second)[1:].append(third)) == [second, third]
    assert names(nn.ModuleList([first]).extend([second, third])[1:].named_children()) == ["0", "1"]


def test_repr_shows_the_tree():
    assert repr(nn.Sequential(nn.Linear(2, 3, bias=False), nn.Sequential(nn.ReLU(), nn.Dropout(0.1)))) == (
        "Sequential(\n"
        "  (0): Linear(in_features=2, out_features=3, bias=False)\n"
        "  (1): Sequential(\n"
        "    (0): ReLU()\n"
        "    (1): Dropout(p=0.1)\n"
        "  )\n"
        ")"
    )


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: nn.Module()(X), NotImplementedError, "Module defines no forward"),
        (lambda: nn.Sequential(nn.ReLU), TypeError, "Sequential: expected a Module"),
        (lambda: nn.Sequential(nn.ReLU())[1], IndexError, "index 1 is out of range for 1 modules"),
        (lambda: Net().register_buffer("a.b", None), KeyError, "without dots"),
        (lambda: Net().register_buffer("forward", None), KeyError, "already has an attribute"),
        (lambda: Net().register_buffer("a", X), TypeError, "not ndarray"),
        (lambda: Net().register_parameter("a", Tensor(X)), TypeError, "not Tensor"),
        (lambda: Net().train("no"), ValueError, "True or False"),
        (lambda: Net().to(jg.int32), TypeError, "must be a float"),
        (lambda: nn.ReLU().to("moon"), ValueError, "unknown device"),
    ],
)
def test_errors(action, error, message):
    with pytest.raises(error, match=message):
        action()


def test_module_dict():
    heads = nn.ModuleDict({"a": nn.Linear(1, 1, bias=False), "b": nn.ReLU()})
    heads["c"] = heads.pop("a")
    assert (list(heads), len(heads), "b" in heads, "a" in heads) == (["b", "c"], 2, True, False)
    assert list(heads.state_dict()) == ["c.weight"] and dict(heads.items()) == {"b": heads.b, "c": heads["c"]}
    with pytest.raises(KeyError, match="already has an attribute 'keys'"):
        heads["keys"] = nn.ReLU()
