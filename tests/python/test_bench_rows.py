import pytest

# The values that a token of minimax-h3 reads and writes.
VALUES = {
    "residual_norm": 4 * 5376,
    "qk_norm_rope": 4 * 7168,
    "gated_activation": 3 * 14336,
    "split_qkv": 6 * 7168,
    "kv_append": 4 * 7168,
}


@pytest.mark.parametrize("operator", VALUES)
def test_it_counts_its_bytes_and_checks_its_output(gatefuse, device, operator):
    results = gatefuse.json("bench", operator, "--device", device, "--tokens", "1,70", "--seconds", 0)
    assert [result["tokens"] for result in results] == [1, 70]
    for result in results:
        assert result["passed"]
        assert result["bytes"] == 2 * VALUES[operator] * result["tokens"]
        assert result["gb_per_second"] == pytest.approx(result["bytes"] / result["us_per_call"] / 1e3)
        assert result["bandwidth"] == ("read" if device == "cpu" else "copy")
        assert result["share_of_limit"] > 0


@pytest.mark.parametrize("operator", VALUES)
@pytest.mark.parametrize(
    ("shape", "kind"), [("minimax-h3-vit", "bf16"), ("moss-image", "f32"), ("qwen3-30b-a3b", "f16")]
)
def test_every_shape_makes_a_valid_call(gatefuse, operator, shape, kind):
    options = ("--device", "reference", "--shape", shape, "--type", kind, "--tokens", 2, "--seconds", 0)
    assert f"{operator} of {shape}, {kind}" in gatefuse.output("bench", operator, *options)


@pytest.mark.parametrize(
    ("operator", "kind", "tokens"),
    [
        ("residual_norm", "f16", 3200),
        ("gated_activation", "bf16", 1200),
        ("split_qkv", "f32", 1200),
        ("kv_append", "f16", 2400),
    ],
)
def test_outputs_that_bypass_the_cache_are_right(gatefuse, operator, kind, tokens):
    options = ("--device", "cpu", "--type", kind, "--tokens", tokens, "--seconds", 0)
    assert gatefuse.json("bench", operator, *options)[0]["passed"]


def test_bad_options_are_named(gatefuse):
    assert "--shape" in gatefuse.error("bench", "split_qkv", "--shape", "olmoe", code=2)
    assert "--type" in gatefuse.error("bench", "split_qkv", "--type", "q4_k", code=2)
    assert "--tokens" in gatefuse.error("bench", "split_qkv", "--tokens", 0, code=2)
