"""The text generator on tiny checkpoints of random weights, beside NumPy."""

import json
from itertools import pairwise

import numpy as np
import pytest

import jitgrad as jg
from jitgrad.engine.kernels import statistics
from jitgrad.settings import current_options

pytest.importorskip("huggingface_hub")
tokenizers = pytest.importorskip("tokenizers")
decoders, generate = map(pytest.importorskip, ("decoders", "generate"))

WIDTH, HEADS, HEAD, WIDE, LAYERS, WORDS, CONTEXT = 32, 4, 8, 48, 2, 256, 24
GPT2 = {"model_type": "gpt2", "n_embd": WIDTH, "n_head": HEADS, "n_layer": LAYERS, "n_positions": CONTEXT}
LLAMA = {
    "model_type": "llama",
    "hidden_size": WIDTH,
    "num_attention_heads": HEADS,
    "num_key_value_heads": HEADS // 2,
    "num_hidden_layers": LAYERS,
    "max_position_embeddings": CONTEXT,
    "rope_theta": 50,
    "rope_scaling": {"type": "linear", "factor": 2.0},
}


def gpt2_shapes():
    linear = {"attn.c_attn": (WIDTH, 3 * WIDTH), "attn.c_proj": (WIDTH, WIDTH)}
    layer = linear | {"mlp.c_fc": (WIDTH, WIDE), "mlp.c_proj": (WIDE, WIDTH), "ln_1": (WIDTH,), "ln_2": (WIDTH,)}
    parts = {f"h.{n}.{name}": shape for n in range(LAYERS) for name, shape in layer.items()} | {"ln_f": (WIDTH,)}
    biases = {f"{name}.bias": shape[-1:] for name, shape in parts.items()}
    parts |= {"wte": (WORDS, WIDTH), "wpe": (CONTEXT, WIDTH)}
    return {f"{name}.weight": shape for name, shape in parts.items()} | biases


def llama_shapes():
    sizes = {"q": WIDTH, "k": WIDTH // 2, "v": WIDTH // 2, "o": WIDTH}
    layer = {f"self_attn.{name}_proj.weight": (size, WIDTH) for name, size in sizes.items()}
    layer |= {"mlp.gate_proj.weight": (WIDE, WIDTH), "mlp.up_proj.weight": (WIDE, WIDTH), "mlp.up_proj.bias": (WIDE,)}
    layer |= {"mlp.down_proj.weight": (WIDTH, WIDE)}
    layer |= {"input_layernorm.weight": (WIDTH,), "post_attention_layernorm.weight": (WIDTH,)}
    shapes = {f"model.layers.{n}.{name}": shape for n in range(LAYERS) for name, shape in layer.items()}
    tables = dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), (WORDS, WIDTH))
    return shapes | tables | {"model.norm.weight": (WIDTH,)}


def attention(query, key, value):
    """Of (tokens, heads, features)."""
    key, value = (np.repeat(each, HEADS // each.shape[1], axis=1) for each in (key, value))
    scores = np.exp(np.einsum("qhf,khf->hqk", query, key) / np.sqrt(HEAD)) * np.tri(len(query))
    return np.einsum("hqk,khf->qhf", scores / scores.sum(axis=2, keepdims=True), value).reshape(len(query), -1)


def gpt2_logits(w, tokens):
    def norm(x, name):
        centred = x - x.mean(axis=1, keepdims=True)
        return centred / np.sqrt(x.var(axis=1, keepdims=True) + 1e-5) * w[f"{name}.weight"] + w[f"{name}.bias"]

    def linear(x, name):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    x = w["wte.weight"][tokens] + w["wpe.weight"][: len(tokens)]
    for h in (f"h.{n}." for n in range(LAYERS)):
        heads = linear(norm(x, h + "ln_1"), h + "attn.c_attn").reshape(len(x), 3, HEADS, HEAD)
        x = x + linear(attention(*heads.swapaxes(0, 1)), h + "attn.c_proj")
        y = linear(norm(x, h + "ln_2"), h + "mlp.c_fc")
        x = x + linear(y * (1 + np.tanh(np.sqrt(2 / np.pi) * (y + 0.044715 * y**3))) / 2, h + "mlp.c_proj")
    return norm(x, "ln_f")[-1] @ w["wte.weight"].T


def llama_logits(w, tokens):
    def norm(x, name):
        return x / np.sqrt((x * x).mean(axis=1, keepdims=True) + 1e-6) * w[f"{name}.weight"]

    def linear(x, name):
        return x @ w[f"{name}_proj.weight"].T + w.get(f"{name}_proj.bias", 0)

    def rotate(x):
        angles = np.arange(len(x))[:, None, None] / 2 / 50 ** (np.arange(0, HEAD, 2) / HEAD)
        turned = (x[..., : HEAD // 2] + 1j * x[..., HEAD // 2 :]) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag], axis=-1)

    x = w["model.embed_tokens.weight"][tokens]
    for h in (f"model.layers.{n}." for n in range(LAYERS)):
        y = norm(x, h + "input_layernorm")
        query, key, value = (linear(y, f"{h}self_attn.{name}").reshape(len(x), -1, HEAD) for name in "qkv")
        x = x + linear(attention(rotate(query), rotate(key), value), h + "self_attn.o")
        y = norm(x, h + "post_attention_layernorm")
        gate = linear(y, h + "mlp.gate")
        x = x + linear(gate / (1 + np.exp(-gate)) * linear(y, h + "mlp.up"), h + "mlp.down")
    return norm(x, "model.norm")[-1] @ w["lm_head.weight"].T


MODELS = {
    "gpt2": (GPT2, gpt2_shapes(), jg.float32, gpt2_logits),
    "llama": (LLAMA, llama_shapes(), jg.bfloat16, llama_logits),
}


def byte_tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({byte: n for n, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return tokenizer


def write_model(folder, name, **settings):
    """Gives a function from tokens to the next one's logits. Llama's weights are in two shards."""
    config, shapes, dtype, logits = MODELS[name]
    rng = np.random.default_rng(0)
    drawn = {key: rng.standard_normal(shape) * (1 if len(shape) == 1 else 0.25) for key, shape in shapes.items()}
    weights = {key: jg.Tensor(values, dtype, "cpu") for key, values in drawn.items()}
    files = {key: f"part {n % 2}" if name == "llama" else "model.safetensors" for n, key in enumerate(weights)}
    for file in set(files.values()):
        jg.save(folder / file, {key: weights[key] for key in weights if files[key] == file})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text(json.dumps(config | settings), encoding="utf-8-sig")
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    exact = {key: weight.numpy().astype(float) for key, weight in weights.items()}
    return lambda tokens: logits(exact, tokens)


def greedy(logits, prompt, count):
    tokens = byte_tokenizer().encode(prompt).ids
    for _ in range(count):
        tokens.append(int(logits(tokens).argmax()))
    return tokens


def run(capsys, folder, prompt, *arguments):
    """The text, and the closing line."""
    generate.main(["--model", str(folder), "--prompt", prompt, "--device", current_options().device, *arguments])
    return capsys.readouterr().out.rsplit("\n\n", 1)


@pytest.mark.parametrize("name", MODELS)
def test_logits_equal_numpys_and_no_length_compiles_again(tmp_path, monkeypatch, name):
    monkeypatch.setattr(decoders, "CHUNK", 5)
    monkeypatch.setattr(decoders, "WINDOW_STEP", 4)
    logits = write_model(tmp_path, name)
    model, _ = generate.load_model(tmp_path, current_options().device)
    tokens, compiled = np.random.default_rng(1).integers(WORDS, size=18).tolist(), []
    for cuts in ((0, 3, 4, 5, 17, 18), (0, 1, 3, 10)):
        cache = model.new_cache(cuts[-1])
        for start, end in pairwise(cuts):
            np.testing.assert_allclose(model(tokens[start:end], start, cache).numpy(), logits(tokens[:end]), atol=1e-4)
            compiled.append(statistics.functions_compiled + statistics.functions_loaded)
    assert len(set(compiled)) == 1


def test_greedy_text_is_streamed_in_whole_characters(tmp_path, capsys):
    tokens = greedy(write_model(tmp_path, "llama"), "né 日", 8)
    text, closing = run(capsys, tmp_path, "né 日", "--tokens", "8")
    assert text == byte_tokenizer().decode(tokens) and text.startswith("né 日")
    assert closing.startswith("8 tokens") and closing.endswith(" tokens/s\n")


def test_generation_stops_at_an_end_token_or_the_contexts_end(tmp_path, capsys):
    tokens = greedy(write_model(tmp_path, "gpt2"), "a" * (CONTEXT - 3), 4)
    assert run(capsys, tmp_path, "a" * (CONTEXT - 3), "--tokens", "99")[0] == byte_tokenizer().decode(tokens)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [WORDS, tokens[-4]]}))
    assert run(capsys, tmp_path, "a" * (CONTEXT - 3), "--tokens", "99")[1].startswith("1 tokens")


def test_the_seed_fixes_what_is_drawn(tmp_path, capsys):
    write_model(tmp_path, "gpt2")
    texts = [run(capsys, tmp_path, "a", "--tokens", "3", "--temperature", "2", "--seed", seed)[0] for seed in "001"]
    assert texts[0] == texts[1] != texts[2]


def test_llama3_scaling_slows_only_the_slow_pairs():
    limits = {"low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 40 * np.pi}
    rope = {"rope_type": "llama3", "rope_theta": 1000, "factor": 4} | limits
    np.testing.assert_allclose(decoders.rotary_frequencies({"rope_parameters": rope}, 6), [1, 0.1 / 2, 0.01 / 4])


@pytest.mark.parametrize(
    ("settings", "prompt", "message"),
    [
        ({}, "", "the prompt is empty"),
        ({}, "a" * (CONTEXT + 1), f"the prompt has {CONTEXT + 1} tokens, and the model's context holds {CONTEXT}"),
        ({"model_type": "t5"}, "a", "model_type is 't5'"),
        ({"hidden_act": "relu"}, "a", "hidden_act is 'relu'"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "a", "rope_type is 'yarn'"),
        ({"sliding_window": 4}, "a", "sliding_window is 4"),
        ({"num_hidden_layers": 3}, "a", "lack 'layers.2.input_layernorm.weight'"),
    ],
)
def test_refusals_name_their_cause(tmp_path, capsys, settings, prompt, message):
    write_model(tmp_path, "llama", **settings)
    with pytest.raises(SystemExit):
        run(capsys, tmp_path, prompt)
    assert message in capsys.readouterr().err
