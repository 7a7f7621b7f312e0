"""Names that begin with hf:, against a stand-in for the hub."""

import subprocess
import sys

import pytest
from hub_server import Hub
from test_llm_command import GREEDY, command
from test_llm_generation import edited_model

import gatefuse
from gatefuse._hub import choose_files
from gatefuse.llm import Model

PARTS = [f"Q8_0/m-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]
DRAFTS = [f"{kind}-m-Q4_K_M.gguf" for kind in ("mtp", "eagle3", "dflash", "dspark")]


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path / "home") as server:
        yield server


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return edited_model(tmp_path_factory.mktemp("models"))


def python(hub, program, offline=False):
    command = [sys.executable, "-c", f"import gatefuse\n{program}"]
    result = subprocess.run(command, env=hub.environment(offline), capture_output=True, text=True)
    return result.stderr.splitlines()[-1] if result.returncode else result.stdout


def test_a_quantization_names_its_files():
    names = ["README.md", "m-UD-Q4_K_M.gguf", "m-Q4_K_M.gguf", "m-BF16.gguf", "mmproj-F16.gguf", *PARTS[::-1]]
    assert choose_files(names) == ["m-Q4_K_M.gguf"]
    assert choose_files(names, "ud-q4_k_m") == ["m-UD-Q4_K_M.gguf"]
    assert choose_files(names, "q8_0") == choose_files(names, file=PARTS[1]) == PARTS
    with pytest.raises(ValueError, match=r"m-BF16\.gguf.*got F16"):
        choose_files(names, "F16")
    with pytest.raises(ValueError, match=r"among .*m-BF16\.gguf.*got README\.md"):
        choose_files(names, file="README.md")
    with pytest.raises(ValueError, match="no GGUF file"):
        choose_files(["model.safetensors", PARTS[0]])
    with pytest.raises(ValueError, match="expected hf:OWNER/REPO"):
        gatefuse.open_gguf("hf:name")


def test_the_usual_choice_is_the_model_and_no_draft():
    assert choose_files([*DRAFTS, "a-long-name-MTP-Q4_K_M.gguf"]) == ["a-long-name-MTP-Q4_K_M.gguf"]
    assert choose_files(["m-dflash-Q4_K_M.gguf", "m-Q8_0.gguf"]) == ["m-Q8_0.gguf"]
    assert choose_files([*DRAFTS, "m-mtp-Q8_0.gguf"]) == ["m-mtp-Q8_0.gguf"]
    assert choose_files([*DRAFTS, "m-BF16.gguf", *PARTS]) == PARTS
    assert choose_files([*DRAFTS, "m-IQ2_XS.gguf"]) == ["m-IQ2_XS.gguf"]
    with pytest.raises(ValueError, match=r":QUANT.*a\.gguf, b\.gguf"):
        choose_files(["a.gguf", "b.gguf"])


def test_a_download_is_made_once_and_then_serves_offline(hub, path):
    hub.files = dict.fromkeys(["m-Q8_0.gguf", "m-Q4_K_M.gguf"], path.read_bytes())
    expected = 0, Model(path, device="cpu").generate("hello", temperature=0, max_tokens=6) + "\n"
    for name, offline in ((":q8_0", False), ("/m-Q8_0.gguf", False), (":Q8_0", True), ("", True)):
        assert (
            command("run", f"hf:owner/name{name}", "hello", *GREEDY, env=hub.environment(offline))[:2]
            == expected
        )
    assert hub.downloads == ["m-Q8_0.gguf"]
    status, _, message = command("run", "hf:owner/name:Q4_K_M", "hello", env=hub.environment(offline=True))
    assert (status, "hf:owner/name:Q4_K_M: " in message) == (1, True)


def test_files_of_different_commits_serve_offline(hub, path, tmp_path):
    other = edited_model(tmp_path, **{"qwen3moe.context_length": 64})
    hub.files = {"m-Q8_0.gguf": path.read_bytes(), "sub/m-Q6_K.gguf": other.read_bytes()}
    length = "print(gatefuse.open_gguf('hf:owner/name:{}').metadata['qwen3moe.context_length'])".format
    assert python(hub, length("Q8_0")) == "128\n"
    hub.commit = "2" * 40
    assert python(hub, length("Q6_K")) == "64\n"
    assert python(hub, f"{length('Q8_0')}; {length('Q6_K')}", offline=True) == "128\n64\n"
    # A download whose filter matches nothing, and a file that was deleted to make room.
    folder = next(hub.home.glob("hub/models--*"))
    (folder / "refs/main").write_text("3" * 40)
    next(folder.glob("snapshots/*/sub/*.gguf")).resolve().unlink()
    assert python(hub, length("Q8_0"), offline=True) == "128\n"


def test_every_loader_takes_such_a_name(hub, path):
    hub.files = {"m.gguf": path.read_bytes()}
    program = """import gatefuse.llm, gatefuse.torch
for load in (gatefuse.torch.load_gguf, gatefuse.MoE.from_gguf, gatefuse.torch.PackedMoE.from_gguf,
             gatefuse.llm.Model, gatefuse.llm.Tokenizer.from_gguf):
    print(type(load("hf:owner/name")).__name__)"""
    assert python(hub, program).split() == ["tuple", "MoE", "PackedMoE", "Model", "Tokenizer"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"general.architecture": "mamba"}, "got 'mamba'"),
        ({"qwen3moe.block_count": 3}, "blk.2.attn_q.weight"),
        ({"tokenizer.ggml.pre": "novel"}, "got 'novel'"),
    ],
)
def test_a_file_that_cannot_run_is_not_downloaded(hub, tmp_path, keys, message):
    hub.files = {"m.gguf": edited_model(tmp_path, **keys).read_bytes()}
    status, _, notes = command("run", "hf:owner/name", "hello", env=hub.environment())
    assert (status, message in notes) == (1, True)
    assert message in python(hub, "import gatefuse.llm; gatefuse.llm.Model('hf:owner/name')")
    assert hub.downloads == []


def test_a_long_header_is_fetched_in_steps(hub, path):
    hub.files = {"m.gguf": path.read_bytes()}
    program = (
        "gatefuse._hub._HEADER_READS = [(99, 99), (99_999, 99)]; print(gatefuse.open_gguf('hf:owner/name'))"
    )
    assert "GGUFFile" in python(hub, program)
