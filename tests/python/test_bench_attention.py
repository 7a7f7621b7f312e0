import pytest


def test_attention_counts_its_arithmetic_and_checks_its_output(gatefuse, device):
    options = ("--device", device, "--tokens", 67, "--sequences", 2, "--seconds", 0)
    results = gatefuse.json("bench", "attention", *options)
    assert {result["size"] for result in results} == {64, 128, 256}
    for result in results:
        assert result["passed"]
        pairs = 67 * 68 / 2 if result["causal"] else 67 * 67
        operations = 2 * 4 * pairs * result["heads"] * result["size"]
        assert result["tflops"] == pytest.approx(operations / result["us_per_call"] / 1e6)


def test_cached_attention_counts_the_keys_in_its_window(gatefuse, device):
    options = ("--device", device, "--sequences", 3, "--depth", 1500, "--window", 1100, "--seconds", 0)
    (result,) = gatefuse.json("bench", "cached_attention", *options)
    assert result["passed"]
    key_bytes = 3 * 1100 * 4 * 128 * 2 * 2
    assert result["key_gb_per_second"] == pytest.approx(key_bytes / result["us_per_call"] / 1e3)


def test_cached_attention_reads_scattered_pages_of_q8_0(gatefuse, device):
    options = ("--device", device, "--sequences", 3, "--depth", 1500, "--type", "q8_0", "--seconds", 0)
    (result,) = gatefuse.json(
        "bench", "cached_attention", *options, "--page-tokens", 128, "--table-width", 40
    )
    assert result["passed"]
    key_bytes = 3 * 1500 * 4 * 136 * 2
    assert result["key_gb_per_second"] == pytest.approx(key_bytes / result["us_per_call"] / 1e3)


def test_bad_options_are_named(gatefuse):
    assert "--shape" in gatefuse.error("bench", "attention", "--shape", "olmoe", code=2)
    assert "divides" in gatefuse.error("bench", "attention", "--heads", 7, "--kv-heads", 2)
    assert "multiple of 2" in gatefuse.error("bench", "cached_attention", "--size", 13)
    assert "power of two" in gatefuse.error("bench", "cached_attention", "--depth", 50, "--page-tokens", 24)
    assert "32" in gatefuse.error("bench", "cached_attention", "--size", 40, "--type", "q8_0")
