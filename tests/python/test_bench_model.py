"""`gatefuse bench model`, and what `inspect` says of whole models."""

import gguf


def test_a_generated_model_is_saved_whole_and_runs(gatefuse, device, tmp_path):
    path = tmp_path / "generated.gguf"
    tests = ("--steps", 2, "--sequences", 2, "--depth", 0, "--prefill", 3, "--seconds", 0)
    results = gatefuse.json("bench", "model", "--layers", 1, "--save", path, "--device", device, *tests)
    assert [(result["test"], result["passed"]) for result in results] == [
        ("prefill 3", True),
        ("decode, 2 sequences", True),
    ]
    lines = [line for line in gatefuse.output("inspect", path).splitlines() if line.startswith("whole model")]
    assert any("runs on cpu: " in line for line in lines)
    described = gatefuse.json("inspect", path)
    path.unlink()
    assert described["model_problem"] is None
    assert {"cpu": True}.items() <= {one["name"]: one["runs"] for one in described["devices"]}.items()
    assert described["metadata"][gguf.Keys.Tokenizer.LIST][33:36] == ["!", '"', "#"]


def test_inspect_says_what_a_model_lacks(gatefuse, model):
    described = gatefuse.json("inspect", model)
    assert (described["moe_problem"], described["devices"]) == (None, [])
    assert "qwen3moe." in described["model_problem"]
    assert "qwen3moe." in gatefuse.error("bench", "model", model)
