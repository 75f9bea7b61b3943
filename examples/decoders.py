"""GPT-2 and Llama-style language models, made from a Hugging Face configuration and its weights.

The weights are used as they are given, 16-bit ones too. The arithmetic is float32.
"""

import math

import numpy as np

import jitgrad as jg
import jitgrad.nn.functional as F

CHUNK = 256
"""A prompt is read this many tokens at a time, which bounds the memory for attention's scores."""
WINDOW_STEP = 128
"""Attention looks at the filled part of the cache, rounded up to this, so that most steps share their sizes."""


def setting(config, name, *supported):
    """The value of a setting. The first of those supported is its default."""
    if (value := config.get(name, supported[0])) not in supported:
        raise ValueError(f"the model's {name} is {value!r}, and only {' or '.join(map(repr, supported))} is supported")
    return value


def attend(query, key, value, cache, positions, window):
    """Add new keys and values to a layer's cache, and attend to it. All three are (tokens, heads, features)."""
    query, key, value = (each.permute_dims((1, 0, 2)) for each in (query, key, value))
    keys, values = cache
    keys[:, positions], values[:, positions] = key, value
    keys, values = keys[:, : window.shape[0]], values[:, : window.shape[0]]
    visible = jg.arange(keys.shape[1], device=keys.device) <= positions[:, None]
    mixed = F.scaled_dot_product_attention(query, keys, values, visible, enable_gqa=True)
    return mixed.permute_dims((1, 0, 2)).reshape(positions.shape[0], -1)


class Decoder:
    """A subclass says how to `embed` tokens, run one `layer`, and `predict` the next token's logits."""

    def __init__(self, layers, context, cache_heads, head_size):
        self.layers, self.context, self.cache_heads, self.head_size = layers, context, cache_heads, head_size

    def new_cache(self, length):
        """Keys and values for each layer, with room for so many tokens."""
        zeros = np.zeros((self.cache_heads, length, self.head_size), np.float32)
        return [[jg.Tensor(zeros, device=self.head.device) for _ in range(2)] for _ in range(self.layers)]

    def __call__(self, tokens, start, cache):
        """The logits of what follows `tokens`, which themselves follow the `start` tokens in the cache."""

        def part(first, end):
            window = np.arange(math.ceil((start + end) / WINDOW_STEP) * WINDOW_STEP)
            return np.array(tokens[first:end]), np.arange(start + first, start + end), window, cache

        last = len(tokens) - 1
        for first in range(0, last, CHUNK):
            self.read(*part(first, min(first + CHUNK, last)))
        return self.step(*part(last, last + 1))

    # Each of these two compiles once, for all positions and lengths, and writes to the cache in place.

    @jg.jit(dynamic_axes={"tokens": {0: "new"}, "positions": {0: "new"}, "window": 0, "cache": {1: "room"}})
    def read(self, tokens, positions, window, cache):
        self.hidden(tokens, positions, window, cache)

    @jg.jit(dynamic_axes={"window": 0, "cache": {1: "room"}})
    def step(self, token, position, window, cache):
        return self.predict(self.hidden(token, position, window, cache)[0])

    def hidden(self, tokens, positions, window, cache):
        x = self.embed(tokens, positions)
        for number in range(self.layers):
            x = self.layer(x, number, cache[number], positions, window)
        return x


class GPT2(Decoder):
    def __init__(self, config, weights):
        setting(config, "activation_function", "gelu_new", "gelu_pytorch_tanh")
        setting(config, "scale_attn_weights", True)
        setting(config, "scale_attn_by_inverse_layer_idx", False)
        super().__init__(
            config["n_layer"], config["n_positions"], config["n_head"], config["n_embd"] // config["n_head"]
        )
        self.weights = {name.removeprefix("transformer."): weight for name, weight in weights.items()}
        self.head = self.weights["wte.weight" if config.get("tie_word_embeddings", True) else "lm_head.weight"]
        self.epsilon = config.get("layer_norm_epsilon", 1e-5)

    def norm(self, x, name):
        return F.layer_norm(x, x.shape[-1], self.weights[f"{name}.weight"], self.weights[f"{name}.bias"], self.epsilon)

    def linear(self, x, name):
        return x @ self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def embed(self, tokens, positions):
        words = F.embedding(tokens, self.weights["wte.weight"]).astype(jg.float32)
        return words + F.embedding(positions, self.weights["wpe.weight"])

    def layer(self, x, number, *attention):
        name = f"h.{number}"
        heads = self.linear(self.norm(x, f"{name}.ln_1"), f"{name}.attn.c_attn")
        query, key, value = jg.unstack(heads.reshape(x.shape[0], 3, -1, self.head_size), axis=1)
        x = x + self.linear(attend(query, key, value, *attention), f"{name}.attn.c_proj")
        wide = self.linear(self.norm(x, f"{name}.ln_2"), f"{name}.mlp.c_fc")
        return x + self.linear(F.gelu(wide, approximate="tanh"), f"{name}.mlp.c_proj")

    def predict(self, x):
        return F.linear(self.norm(x, "ln_f"), self.head)


def rotary_frequencies(config, head_size):
    """How fast each pair of a head's features turns with the position."""
    rope = config | (config.get("rope_scaling") or config.get("rope_parameters") or {})
    setting(rope, "partial_rotary_factor", 1.0)
    kind = setting(rope, "rope_type" if "rope_type" in rope else "type", "default", "linear", "llama3")
    frequencies = float(rope.get("rope_theta", 10_000)) ** -(np.arange(0, head_size, 2) / head_size)
    if kind == "llama3":  # only the pairs that turn little within the original context are slowed
        turns = frequencies * rope["original_max_position_embeddings"] / (2 * math.pi)
        limits = rope["low_freq_factor"], rope["high_freq_factor"]
        return frequencies * np.interp(turns, limits, (1 / rope["factor"], 1))
    return frequencies / rope["factor"] if kind == "linear" else frequencies


class Llama(Decoder):
    def __init__(self, config, weights):
        setting(config, "hidden_act", "silu")
        if config.get("use_sliding_window", True):
            setting(config, "sliding_window", None)
        heads = config["num_attention_heads"]
        cache_heads = config.get("num_key_value_heads") or heads
        head_size = config.get("head_dim") or config["hidden_size"] // heads
        super().__init__(config["num_hidden_layers"], config["max_position_embeddings"], cache_heads, head_size)
        self.weights = {name.removeprefix("model."): weight for name, weight in weights.items()}
        self.head = self.weights["embed_tokens.weight" if config.get("tie_word_embeddings") else "lm_head.weight"]
        self.epsilon = config.get("rms_norm_eps", 1e-6)
        self.frequencies = jg.Tensor(rotary_frequencies(config, head_size), jg.float32, self.head.device)

    def norm(self, x, name):
        return F.rms_norm(x, x.shape[-1], self.weights[f"{name}.weight"], self.epsilon)

    def linear(self, x, name):
        return F.linear(x, self.weights[f"{name}_proj.weight"], self.weights.get(f"{name}_proj.bias"))

    def rotate(self, x, positions):
        angles = positions[:, None, None] * self.frequencies
        (first, second), cos, sin = jg.split(x, 2, axis=-1), jg.cos(angles), jg.sin(angles)
        return jg.stack([first * cos - second * sin, second * cos + first * sin], axis=-2).reshape(x.shape)

    def embed(self, tokens, positions):
        return F.embedding(tokens, self.weights["embed_tokens.weight"]).astype(jg.float32)

    def layer(self, x, number, cache, positions, window):
        name, heads = f"layers.{number}", (x.shape[0], -1, self.head_size)
        normed = self.norm(x, f"{name}.input_layernorm")
        query, key, value = (self.linear(normed, f"{name}.self_attn.{each}").reshape(heads) for each in "qkv")
        mixed = attend(self.rotate(query, positions), self.rotate(key, positions), value, cache, positions, window)
        x = x + self.linear(mixed, f"{name}.self_attn.o")
        normed = self.norm(x, f"{name}.post_attention_layernorm")
        gated = F.silu(self.linear(normed, f"{name}.mlp.gate")) * self.linear(normed, f"{name}.mlp.up")
        return x + self.linear(gated, f"{name}.mlp.down")

    def predict(self, x):
        return F.linear(self.norm(x, "norm"), self.head)


ARCHITECTURES = {"gpt2": GPT2, "llama": Llama, "mistral": Llama, "qwen2": Llama}


def architecture(config):
    """The class for a configuration."""
    setting(config, "quantization_config", None)
    return ARCHITECTURES[setting({"model_type": None} | config, "model_type", *ARCHITECTURES)]
