"""A call of each operator with no option at its default, and its result in plain NumPy."""

from dataclasses import dataclass, field

import gguf
import numpy as np
from model_files import random_weights
from numpy_moe import logistic, row_errors

import gatefuse

T, H, F, E, K = 5, 256, 288, 6, 2
EXACT = {"precision": "exact", "batch_invariant": True}


@dataclass
class Call:
    operator: str
    arguments: dict
    results: list
    changed: dict = field(default_factory=dict)

    def convert(self, convert):
        """The arguments as copies in another library."""

        def converted(value):
            if isinstance(value, gatefuse.Packed):
                return gatefuse.packed(converted(value.data), value.type)
            return convert(value.copy()) if isinstance(value, np.ndarray) else value

        return {name: converted(value) for name, value in self.arguments.items()}

    def check(self, arguments, returned, to_numpy=np.asarray):
        returned = [] if returned is None else returned if isinstance(returned, tuple) else [returned]
        pairs = list(zip(returned, self.results, strict=True))
        for name, before in self.arguments.items():
            if name in self.changed:
                pairs.append((arguments[name], self.changed[name]))
            elif isinstance(before, np.ndarray):
                np.testing.assert_array_equal(to_numpy(arguments[name]), before, err_msg=name)
        for actual, expected in pairs:
            assert_close(to_numpy(actual), expected)


def assert_close(actual, expected, tolerance=3e-3):
    assert actual.shape == expected.shape
    if expected.dtype.kind == "i":
        np.testing.assert_array_equal(actual, expected)
        return
    is_zero = ~expected.any(axis=-1)
    assert not actual[is_zero].any()
    assert row_errors(actual[~is_zero].astype(np.float64), expected[~is_zero]).max(initial=0) <= tolerance


rng = np.random.default_rng(0)


def floats(*shape):
    return rng.standard_normal(shape, dtype=np.float32)


def weights(name, *shape):
    """Packed weights, and their values as PyPI's gguf decodes them."""
    data = random_weights(rng, name, shape, shape[-1] ** -0.5)
    return gatefuse.packed(data, name), gguf.dequantize(data, gguf.GGMLQuantizationType[name]).astype(float)


def rms(x, eps):
    return x / np.sqrt((x.astype(float) ** 2).mean(axis=-1, keepdims=True) + eps)


def softmax(x):
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def clamped(gate, up, limit=1.5, alpha=1.2):
    gate = np.minimum(gate, limit)
    return gate * logistic(alpha * gate) * (np.clip(up, -limit, limit) + 1)


def slot_products(x, values, ids, bias):
    x = np.broadcast_to(x[:, None], (*ids.shape, x.shape[1])) if x.ndim == 2 else x
    return np.einsum("tsk,tsnk->tsn", x, values[ids % len(values)]) + bias[ids % len(values)]


def matrix_calls():
    w, values = weights("Q4_K", F, H)
    x, bias, ids = floats(T, H), floats(F), np.array([3, F, 0, -1])
    yield Call("dequantize", {"w": w}, [values])
    yield Call("gather_rows", {"w": w, "ids": ids}, [values[ids % F] * (ids % F == ids)[:, None]])
    options = {"out_dtype": "float16", **EXACT}
    yield Call("linear", {"x": x, "w": w, "bias": bias, **options}, [x @ values.T + bias])
    back = {"x": floats(T, F), "w": w, "weight_scale": np.float32([0.5])}
    yield Call("transposed_matmul", back, [back["x"] @ values / 2])

    others = {"w2": weights("Q8_0", 32, H), "w3": weights("Q6_K", 8, H), "w4": weights("Q4_K", 24, H)}
    biases = {"bias2": floats(32), "bias3": floats(8), "bias4": floats(24)}
    norm = {"norm_weight": floats(H), "eps": 0.5, "settled": True}
    panel = (
        rms(x, 0.5) * norm["norm_weight"] @ np.concatenate([values, *(two[1] for two in others.values())]).T
    )
    panel[:, F:] += np.concatenate(list(biases.values()))
    packed = {name: two[0] for name, two in others.items()}
    yield Call("linear", {"x": x, "w": w, **packed, **biases, **norm, **EXACT}, [panel])
    residual = {"residual": floats(T, F), "residual_scale": 0.25}
    yield Call("linear", {"x": x, "w": w, **residual, **EXACT}, [residual["residual"] + x @ values.T / 4])


def route_call():
    logits, bias = floats(T, 8), floats(8) / 4
    scores = logistic(logits.astype(float))
    groups = (scores + bias).reshape(T, 4, 2)
    stays = groups.sum(axis=2).argsort(axis=1).argsort(axis=1) >= 2
    ids = np.argsort(-np.where(stays[..., None], groups, -np.inf).reshape(T, 8), axis=1)[:, :3]
    options = {"normalize": False, "score": "sigmoid", "groups": 4, "top_groups": 2, "scale": 2.5}
    results = [ids, 2.5 * np.take_along_axis(scores, ids, axis=1)]
    return Call("route", {"logits": logits, "top_k": 3, "bias": bias, **options}, results)


def expert_calls():
    (gate, gates), (up, ups), (down, downs) = (
        weights("Q4_K", E, F, H),
        weights("Q6_K", E, F, H),
        weights("Q8_0", E, H, F),
    )
    x, shares = floats(T, H), floats(T, K)
    ids = np.array([[0, 5], [2, 2], [-1, 4], [1, E], [3, 0]], np.int32)
    filled = (ids % E == ids)[..., None]
    biases = {"gate_bias": floats(E, F), "up_bias": floats(E, F)}
    gate_values = slot_products(x, gates, ids, biases["gate_bias"])
    gated = clamped(gate_values, slot_products(x, ups, ids, biases["up_bias"]))
    activation = gatefuse.Activation("swiglu_clamped", limit=1.5, alpha=1.2)
    pair = {"x": x, "gate": gate, "up": up, "ids": ids, "activation": activation, **biases, **EXACT}
    single = {"x": x, "w": gate, "ids": ids, "bias": biases["gate_bias"], **EXACT}
    yield Call("expert_matmul", single, [gate_values * filled])
    back = {"x": floats(T, K, F), "w": gate, "ids": ids}
    yield Call("transposed_matmul", back, [np.einsum("tsn,tsnk->tsk", back["x"], gates[ids % E]) * filled])
    yield Call("expert_gate_up", pair, [gated * filled])

    down_bias = floats(E, H)
    whole = (slot_products(gated, downs, ids, down_bias) * filled * shares[..., None]).sum(axis=1)
    rest = {"down": down, "down_bias": down_bias, "weights": shares, "ids": ids + 3, "first_expert": 3}
    yield Call("moe_experts", pair | rest, [whole])

    slots, shared, logit = floats(T, K, H), floats(T, H), floats(T)
    combined = (slots * shares[..., None]).sum(axis=1) + logistic(logit)[:, None] * shared
    yield Call(
        "combine", {"slots": slots, "weights": shares, "shared": shared, "shared_gate": logit}, [combined]
    )


def residual_calls():
    x, y, weight, rows = floats(T, H), floats(T, H), floats(H), np.array([2, 0, 1, 1, 2], np.int32)
    gate, scale, shift = floats(3, 3, H)
    norm = {"weight": weight, "eps": 0.5, "rows": rows, "scale": scale, "shift": shift, "out_scale": 0.25}

    def normed(values):
        return (rms(values, 0.5) * weight * (1 + scale[rows]) + shift[rows]) * 0.25

    updated = x + gate[rows] * y
    yield Call("residual_norm", {"x": x, "y": y, "gate": gate, **norm}, [normed(updated)], {"x": updated})
    yield Call("residual_norm", {"x": x, **norm}, [normed(x)])
    shifted = {"x": x + 3, "centered": True}
    yield Call("residual_norm", shifted | norm, [normed(x - x.mean(axis=1, keepdims=True))])
    scaled = {"x": x, "y": y, "norm": False, "bias": gate[0], "layer_scale": weight}
    yield Call("residual_norm", scaled, [], {"x": x + weight * (y + gate[0])})


def rotation_calls():
    heads = {"q": floats(T, 4, 64), "k": floats(T, 2, 64), "v": floats(T, 2, 64)}
    biases = {f"{name}_bias": floats(*values.shape[1:]) for name, values in heads.items()}
    scales = {"q_weight": floats(64), "k_weight": floats(64)}
    angles, positions = floats(9, 24), np.array([8, 0, 3, 3, 1], np.int32)
    changed = {name: values + 0.5 * biases[f"{name}_bias"] for name, values in heads.items()}
    for name, factor in (("q", 0.3), ("k", 1)):
        values = rms(changed[name], 0.1) * scales[f"{name}_weight"] * factor
        turned = (values[..., 0:48:2] + 1j * values[..., 1:48:2]) * np.exp(1j * angles[positions])[:, None]
        values[..., 0:48:2], values[..., 1:48:2] = turned.real, turned.imag
        changed[name] = values
    options = {"eps": 0.1, "q_scale": 0.3, "bias_scale": 0.5, "interleaved": True, "positions": positions}
    tables = {"cos": np.cos(angles), "sin": np.sin(angles)}
    arguments = heads | tables | biases | scales | options
    yield Call("qk_norm_rope", arguments, [], changed)

    pools = {"k_cache": floats(3, 16, 2, 64), "v_cache": floats(3, 16, 2, 64)}
    places = {"slots": np.int32([0, 0, 0, 1, 1]), "page_table": np.int32([[2, 1], [0, 1]])}
    written = {name: pool.copy() for name, pool in pools.items()}
    for name in "kv":
        written[f"{name}_cache"][[2, 2, 2, 0, 0], positions] = changed[name]
    yield Call("qk_norm_rope", arguments | pools | places, [], changed | written)

    values = arguments | {"v": floats(T, 2, 96), "v_weight": floats(96)}
    del values["v_bias"]
    yield Call("qk_norm_rope", values, [], changed | {"v": rms(values["v"], 0.1) * values["v_weight"]})


def copy_calls():
    gate, up, gate_bias, up_bias = floats(T, F), floats(T, F), floats(F), floats(F)
    first, second = gate + gate_bias, up + up_bias
    situ = 2 * np.tanh(first / 2) * logistic(first) * 3 * np.tanh(second / 3)
    options = {"kind": gatefuse.Activation("situ", gate_cap=2, up_cap=3), "out_scale": 0.5}
    arrays = {"gate": gate, "up": up, "gate_bias": gate_bias, "up_bias": up_bias}
    yield Call("gated_activation", arrays | options, [situ * 0.5])
    matrix = np.array([[(-1) ** (i & j).bit_count() for j in range(32)] for i in range(32)]) / 32**0.5
    signs = np.sign(gate_bias)
    mixed = ((gate * signs).reshape(-1, 32) @ matrix).reshape(T, F)
    yield Call("hadamard", {"x": gate, "block_size": 32, "signs": signs}, [mixed])
    widths = {"q_width": 160, "k_width": 96, "v_width": 32}
    yield Call("split_qkv", {"qkv": gate, **widths}, np.split(gate, [160, 256], axis=1))

    caches, new = {"k_cache": floats(2, 7, 2, 64), "v_cache": floats(2, 7, 2, 64)}, floats(2, 3, 2, 64)
    places = {"slots": np.array([1, 0, 1], np.int32), "positions": np.array([6, 2, 0], np.int32)}
    changed = {name: cache.copy() for name, cache in caches.items()}
    for cache, values in zip(changed.values(), new, strict=True):
        cache[places["slots"], places["positions"]] = values
    yield Call("kv_append", caches | places | {"k": new[0], "v": new[1]}, [], changed)


def attend(q, k, v, scale, window=None, sinks=None):
    """One causal sequence."""
    k, v = (np.repeat(values, q.shape[1] // k.shape[1], axis=1).astype(float) for values in (k, v))
    age = np.arange(len(k) - len(q), len(k))[:, None] - np.arange(len(k))
    scores = np.where(
        (age >= 0) & (age < (window or len(k))), scale * np.einsum("qhd,khd->hqk", q, k), -np.inf
    )
    sink = np.broadcast_to(-np.inf if sinks is None else sinks[:, None, None], (*scores.shape[:2], 1))
    return np.einsum("hqk,khd->qhd", softmax(np.concatenate([scores, sink], axis=2))[..., :-1], v)


def attention_calls():
    q, (k, v), sinks = floats(2, T, 4, 64), floats(2, 2, 9, 2, 64), floats(4)
    options = {"causal": True, "scale": 0.2, "out_scale": 2.0, "batch_invariant": True}
    expected = 2 * np.stack([attend(*sequence, 0.2) for sequence in zip(q, k, v, strict=True)])
    yield Call("attention", {"q": q, "k": k, "v": v, **options}, [expected])

    lists = {"query_starts": [0, 2], "key_lengths": [9, 4], "slots": [1, 0]}
    arrays = {"q": q[0], "k_cache": k, "v_cache": v} | {name: np.int32(ids) for name, ids in lists.items()}
    parts = [attend(q[0, :2], k[1], v[1], 0.2, 3, sinks), attend(q[0, 2:], k[0, :4], v[0, :4], 0.2, 3, sinks)]
    arguments = arrays | {"scale": 0.2, "window": 3, "sinks": sinks}
    yield Call("cached_attention", arguments, [np.concatenate(parts)])

    pools = {"k_cache": floats(3, 16, 2, 64), "v_cache": floats(3, 16, 2, 64)}
    pools["k_cache"][[2, 0], :9], pools["v_cache"][[2, 0], :9] = k, v
    paged = pools | {"page_table": np.int32([[2, 1], [0, 1]]), "gate": floats(T, 4, 64)}
    yield Call("cached_attention", arguments | paged, [np.concatenate(parts) * logistic(paged["gate"])])

    narrow = {"v_cache": np.ascontiguousarray(v[..., :10])}
    yield Call("cached_attention", arguments | narrow, [np.concatenate(parts)[..., :10]])
    yield Call("attention", {"q": q, "k": k, "v": narrow["v_cache"], **options}, [expected[..., :10]])

    rows = np.ascontiguousarray(k[:, :, :1])
    parts = [attend(q[0, :2], rows[1], rows[1], 0.2), attend(q[0, 2:], rows[0, :4], rows[0, :4], 0.2)]
    latent = {"q": q[0, ..., :48].copy(), "q_rotary": q[0, ..., 48:].copy(), "cache": rows, "scale": 0.2}
    latent |= {name: arrays[name] for name in lists}
    yield Call("latent_attention", latent, [np.concatenate(parts)[..., :48]])


# Two sequences: the first goes on from slot 1, and the second starts afresh in slot 0.
SEQUENCES = {"starts": np.int32([0, 2]), "slots": np.int32([1, 0]), "lengths": np.int32([9, 3])}
STRETCHES = ((1, slice(0, 2)), (0, slice(2, T)))


def convolve(x, weight, state, step=1):
    after, sums = state * np.float32([0, 1])[:, None, None], []
    for slot, tokens in STRETCHES:
        inputs = np.concatenate([after[slot], x[tokens]])
        sums += [(inputs[first::step][:4] * weight.T).sum(axis=0) for first in range(len(inputs) - 3 * step)]
        after[slot] = inputs[-3 * step :]
    return np.array(sums) * logistic(np.array(sums)), after


def delta_rule(q, k, v, state, decay, decay_bias, decay_scale, strength):
    queries, keys = (np.tile(a / np.sqrt((a**2).sum(axis=2, keepdims=True) + 0.5), (1, 2, 1)) for a in (q, k))
    after, out = state * np.float64([0, 1])[:, None, None, None], np.zeros(v.shape)
    for slot, tokens in STRETCHES:
        for t in range(T)[tokens]:
            after[slot] *= np.exp(decay_scale * np.logaddexp(0, decay[t] + decay_bias))[:, None, None]
            news = logistic(strength[t])[:, None] * (v[t] - np.einsum("hkv,hk->hv", after[slot], keys[t]))
            after[slot] += keys[t][:, :, None] * news[:, None]
            out[t] = np.einsum("hkv,hk->hv", after[slot], queries[t]) / 32**0.5
    return out, after


def recurrence_calls():
    arrays = {"x": floats(T, H), "weight": floats(H, 4), "state": floats(2, 6, H)}
    out, after = convolve(**arrays, step=2)
    yield Call("causal_conv", arrays | SEQUENCES | {"silu": True, "dilation": 2}, [out], {"state": after})

    heads = {"q": floats(T, 2, 32), "k": floats(T, 2, 32), "v": floats(T, 4, 16)}
    rest = {"decay": floats(T, 4), "decay_bias": floats(4), "decay_scale": -np.abs(floats(4))}
    rest |= {"strength": floats(T, 4), "state": floats(2, 4, 32, 16)}
    arguments = heads | rest | SEQUENCES | {"tiled_heads": True, "eps": 0.5}
    out, after = delta_rule(**heads, **rest)
    yield Call("gated_delta", arguments, [out], {"state": after})

    layer = {"convolution": floats(192, 4), "past": floats(2, 3, 192), "norm_weight": floats(16)}
    layer |= {"gate": floats(T, 4, 16), "counters": np.zeros(4, np.int32)}
    panel = np.concatenate([values.reshape(T, 64) for values in heads.values()], axis=1)
    panel, past = convolve(panel, layer["convolution"], layer["past"])
    parts = zip(np.split(panel, 3, axis=1), heads.values(), strict=True)
    out, after = delta_rule(*(part.reshape(like.shape) for part, like in parts), **rest)
    out = rms(out, 0.5) * layer["norm_weight"] * logistic(layer["gate"])
    changed = {"state": after, "past": past, "counters": layer["counters"]}
    yield Call("gated_delta", arguments | layer, [out * layer["gate"]], changed)
    yield Call("gated_delta", arguments | layer | {"logistic_gate": True}, [out], changed)


def stream_calls():
    x, y, weight = floats(T, 3, H), floats(T, H), floats(3, H)
    arguments = {"x": x, "weight": weight, "y": y, "y_scale": 2.0, "eps": 0.5, "out_scale": 0.25}
    gate, query, key = floats(T, 3), floats(T, 3, H), floats(T, 3, H)
    after = x + 2 * logistic(gate)[:, :, None] * y[:, None]
    yield Call("stream_norm", arguments | {"gate": gate}, [rms(after, 0.5) * weight / 4], {"x": after})

    affinity = (query * key).sum(axis=2, keepdims=True) / H**0.5
    after = 2 * logistic(np.sign(affinity) * np.abs(affinity) ** 0.5) * y[:, None]
    arguments = arguments | {"query": query, "key": key, "overwrite": True}
    yield Call("stream_norm", arguments, [rms(after, 0.5) * weight / 4], {"x": after})


def sparse_calls():
    """Five tokens of one sequence, which lies in pages 2 and 0, choose two blocks of four keys."""
    positions = np.int32([2, 7, 22, 23, 30])
    places = {"slots": np.zeros(T, np.int32), "positions": positions, "block_tokens": 4}
    places["page_table"] = np.int32([[2, 0]])
    q, index = floats(T, 4, 32).round(), floats(3, 16, 1, 32).round().astype(np.float16)
    scores = (q @ index[[2, 0]].reshape(32, 32)[3::4].T).clip(min=0).sum(axis=1)
    blocks = np.full((T, 3), -1, np.int32)
    for t, length in enumerate(positions + 1):
        best = sorted(np.argsort(-scores[t, : length // 4], kind="stable")[:2])
        listed = best + [length // 4] * bool(length % 4)
        blocks[t, : len(listed)] = listed
    yield Call("select_blocks", {"q": q, "k_cache": index, **places, "top_k": 2}, [blocks])

    caches = {name: floats(3, 16, 2, 32).astype(np.float16) for name in ("k_cache", "v_cache")}
    k, v = (cache[[2, 0]].reshape(32, 2, 32).repeat(2, axis=1).astype(float) for cache in caches.values())
    keys, gate = np.arange(32), floats(T, 4, 32)
    seen = (keys // 4 == blocks[:, :, None]).any(axis=1) & (keys <= positions[:, None])
    shares = softmax(np.where(seen[:, None], 0.2 * np.einsum("thd,khd->thk", q, k), -np.inf))
    arguments = {"q": q, **caches, "blocks": blocks, **places, "gate": gate, "scale": 0.2}
    out = np.einsum("thk,khd->thd", shares, v) * logistic(gate)
    yield Call("sparse_attention", arguments | {"batch_invariant": True}, [out])


def sample_call():
    """Each row has one setting that leaves a single candidate, so that no random number matters."""
    logits, rows = floats(4, 64), np.arange(4)
    order = np.argsort(-logits, axis=1)
    settings = {"temperatures": np.float32([0, 9, 9, 9]), "top_k": np.int32([0, 1, 0, 0])}
    settings |= {"top_p": np.float32([1, 1, 1e-3, 1]), "min_p": np.float32([0, 0, 0, 1])}
    settings |= {"seeds": np.int64([5, 6, 7, 8]), "positions": np.int32([0, 1, 2, 3])}
    # The tables take the likeliest token away from the first three rows.
    bias, mask, counts = np.zeros((1, 64), np.float32), np.ones((1, 64), bool), np.zeros((1, 64), np.int32)
    bias[0, order[0, 0]], mask[0, order[1, 0]], counts[0, order[2, 0]] = -50, False, 2
    tables = {
        "bias": bias,
        "mask": np.packbits(mask, axis=1, bitorder="little").view(np.int32),
        "counts": counts,
    }
    for row, name in enumerate(("bias_rows", "mask_rows", "count_rows")):
        tables[name] = np.where(rows == row, 0, -1).astype(np.int32)
    tables["penalties"] = np.float32([[1, 50, 0]] * 4)
    tokens, logarithms = order[rows, [1, 1, 1, 0]], np.log(softmax(logits.astype(float)))
    changed = {"log_probabilities": logarithms[rows, tokens], "top_tokens": order[:, :3]}
    changed["top_log_probabilities"] = np.take_along_axis(logarithms, order[:, :3], axis=1)
    outputs = {
        name: np.zeros(values.shape, np.int32 if values.dtype.kind == "i" else np.float32)
        for name, values in changed.items()
    }
    changed["counts"] = counts + 2 * (np.arange(64) == tokens[2])
    return Call("sample", {"logits": logits, **settings, **tables, **outputs}, [tokens], changed)


def accept_call():
    """The first sequence keeps one of its two drafts, and the second both."""
    arguments = {"tokens": np.int32([5, 1, 2, 5, 3, 3]), "draws": np.int32([1, 0, 4, 3, 3, 2])}
    arguments |= {"starts": np.int32([0, 3]), "table": np.int32([[10, 11, 12, 13, 14, 15]])}
    arguments |= {"counts": np.zeros((1, 6), np.int32), "count_rows": np.int32([-1, 0])}
    arguments["chosen"] = np.zeros((1, 2), np.int32)
    changed = {"chosen": np.int32([[11, 15]]), "counts": np.int32([[0, 0, 2, 4, 0, 0]])}
    return Call("accept_drafts", arguments, [np.int32([1, 5]), np.int32([0, 2])], changed)


CALLS = [
    *matrix_calls(),
    route_call(),
    *expert_calls(),
    *residual_calls(),
    *rotation_calls(),
    *copy_calls(),
    *attention_calls(),
    *recurrence_calls(),
    *stream_calls(),
    *sparse_calls(),
    sample_call(),
    accept_call(),
]
NAMES = [call.operator for call in CALLS]
BY_NAME = {call.operator: call for call in reversed(CALLS)}
