"""Recurrent cells against NumPy, and the layers against loops over their cells."""

import numpy as np
import pytest

import jitgrad as jg
from jitgrad import nn
from tests.tensor.helpers import assert_close, values


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def projections(cell, x, h):
    weight_ih, weight_hh, bias_ih, bias_hh = (tensor.numpy() for tensor in cell.state_dict().values())
    return x @ weight_ih.T + bias_ih, h @ weight_hh.T + bias_hh


def test_lstm_cell():
    cell, x, (h, c) = nn.LSTMCell(3, 4), values(2, 3), values(2, 2, 4)
    i, f, g, o = np.split(sum(projections(cell, x, h)), 4, -1)
    wanted = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
    assert_close(jg.stack(cell(x, (h, c))), [sigmoid(o) * np.tanh(wanted), wanted])


def test_gru_cell_without_a_batch():
    cell, x, h = nn.GRUCell(3, 4), values(3), values(4)
    given, kept = (np.split(each, 3) for each in projections(cell, x, h))
    reset, update = sigmoid(given[0] + kept[0]), sigmoid(given[1] + kept[1])
    assert_close(cell(x, h), (1 - update) * np.tanh(given[2] + reset * kept[2]) + update * h)


def hidden(state):
    return state[0] if isinstance(state, tuple) else state


@pytest.mark.parametrize(("kind", "cell_kind"), [(nn.LSTM, nn.LSTMCell), (nn.GRU, nn.GRUCell)])
def test_layers_and_their_gradients(kind, cell_kind):
    layer, x = kind(8, 4, 2, batch_first=True, bidirectional=True), values(2, 3, 8)
    cells = {suffix: cell_kind(8, 4) for suffix in ("_l0", "_l0_reverse", "_l1", "_l1_reverse")}
    pairs = {name + suffix: each for suffix, cell in cells.items() for name, each in cell.named_parameters()}
    assert list(layer.state_dict()) == list(pairs)
    layer.load_state_dict(pairs)

    def run(cell, steps):
        states = [None]
        for step in steps:
            states.append(cell(step, states[-1]))
        return [hidden(state) for state in states[1:]]

    steps, last = list(x.swapaxes(0, 1)), []
    for number in "01":
        ahead, back = run(cells[f"_l{number}"], steps), run(cells[f"_l{number}_reverse"], steps[::-1])
        steps = [jg.concat(both, axis=-1) for both in zip(ahead, back[::-1], strict=True)]
        last += [ahead[-1], back[-1]]
    wanted = jg.stack(steps, axis=1)
    wanted.square().sum().backward()

    @jg.jit
    def train(x):
        output, state = layer(x)
        output.square().sum().backward()
        return output, hidden(state)

    output, state = train(x)
    assert_close(output, wanted.numpy())
    assert_close(state, jg.stack(last).numpy())
    for name, parameter in layer.named_parameters():
        assert_close(parameter.grad, pairs[name].grad.numpy())


def test_errors():
    with pytest.raises(ValueError, match="LSTM: expected 2 or 3 axes with 3 features"):
        nn.LSTM(3, 4)(values(5, 2, 4))
    with pytest.raises(ValueError, match=r"LSTM: the state must be a pair \(h, c\), each of shape \(1, 2, 4\)"):
        nn.LSTM(3, 4)(values(5, 2, 3), values(1, 2, 4))
