"""Each extra, installed alone from a git address with the newest packages, does what the docs say.

`.ci/run installs` runs this. It needs PyPI, and the real models in the folder GATEFUSE_MODELS.
"""

import contextlib
import json
import os
import re
import shutil
import socket
import venv
from pathlib import Path

import pytest
from conversations import by_chat, by_messages, by_responses
from diffusion_models import random_lora, write_flux_folder
from guides import blocks
from hub_server import Hub
from safetensors.torch import save_file
from servers import command
from sources import ROOT, git_address, output
from whole_models import RECIPES, with_vocabulary, write_whole_model

MODELS = Path(os.environ["GATEFUSE_MODELS"])
REAL = ("smollm2.gguf", "granite.gguf")
QUESTION = "What is the capital of France?"


class User:
    """Has a new environment with one extra, and a folder of files outside the checkout."""

    def __init__(self, folder, address, extra):
        self.folder, programs = folder, folder / "environment/bin"
        with socket.create_server(("127.0.0.1", 0)) as free:
            alone = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "1"}
        self.environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {
            "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
            # The stage `cuda` compiles the rest. With a folder as deep as the others, ccache has the objects.
            "SKBUILD_CMAKE_DEFINE": "GATEFUSE_CUDA=OFF",
            "SKBUILD_BUILD_DIR": "build/wheel",
            "CXX": os.environ.get("CXX", "c++"),
            "CUDA_VISIBLE_DEVICES": "",
            "GLOO_SOCKET_IFNAME": "lo",
            "RANK": "0",
            **alone,
        }
        venv.create(programs.parent, symlinks=True, with_pip=True)
        self.run("pip", "install", "--no-compile", f"gatefuse{f'[{extra}]' if extra else ''} @ {address}")

    def run(self, *command, piped="", **more):
        return output(*command, input=piped, cwd=self.folder, env=self.environment | more, timeout=1500)

    def take_model(self, name=None):
        """model.gguf becomes a real model, or else the small one whose sizes the docs' examples print."""
        path = self.folder / "model.gguf"
        path.unlink(missing_ok=True)
        if name is None:
            write_whole_model(path, RECIPES["qwen3moe"], with_vocabulary)
        else:
            path.symlink_to(MODELS / name)

    def run_examples(self, page, *end):
        return int(self.run("python", "-I", ROOT / "tests/package/guides.py", ROOT / page, *end).split()[-1])

    def run_commands(self, page, program, **options):
        """The lines of the page's shell examples that call the program, but for servers, which never end."""
        lines = "".join(block[1] for block in blocks((ROOT / page).read_text(), "sh")).splitlines()
        own = [line for line in lines if re.match(rf"(.* \| )?{program} (?!serve )", line)]
        assert own
        return [self.run("bash", "-o", "pipefail", "-c", line, **options) for line in own]


@pytest.fixture(scope="module")
def install(tmp_path_factory):
    # The address names a commit, so pip builds the wheel once for each process of tests.
    address = git_address(tmp_path_factory.mktemp("source") / "gatefuse")

    @contextlib.contextmanager
    def installed(extra):
        folder = tmp_path_factory.mktemp("user")
        try:
            yield User(folder, address, extra)
        finally:
            shutil.rmtree(folder)  # PyTorch takes gigabytes

    return installed


def test_llm(install):
    with install("llm") as user:
        for name in REAL:
            assert "Paris" in user.run("gatefuse-llm", "run", MODELS / name, QUESTION, "--temperature", "0")
            turns = f"{QUESTION}\nAnd that of Italy?\n"
            answers = user.run("gatefuse-llm", "chat", MODELS / name, "--temperature", "0", piped=turns)
            assert re.search("Paris.*Rome", answers, re.DOTALL)

        user.take_model("smollm2.gguf")
        for name in ("notes.txt", "text.txt"):
            shutil.copy(ROOT / "LICENSE", user.folder / name)
        with Hub(user.folder / "hub") as hub:
            hub.files = {"granite-Q4_K_M.gguf": (MODELS / "granite.gguf").read_bytes()}
            own_hub = {
                name: value for name, value in hub.environment().items() if name.startswith(("HF_", "no_"))
            }
            for page in ("README.md", "docs/models.md"):
                assert all(map(str.strip, user.run_commands(page, "gatefuse-llm", piped=QUESTION, **own_hub)))
        assert hub.downloads == ["granite-Q4_K_M.gguf"]
        user.take_model()
        assert user.run_examples("docs/models.md") > 0


def test_serve(install, capsys):
    with install("serve") as user:
        own = {"program": ["gatefuse-llm"], "cwd": user.folder, "env": user.environment}
        with command(MODELS / "granite.gguf", "--context", "2048", **own) as server:
            assert [server.ask(path).status for path in ("/", "/chat.css", "/chat.js")] == [200] * 3
            for converse in (by_chat, by_responses, by_messages):
                assert "23" in converse(server)
            for text in ((ROOT / "README.md").read_text(), (ROOT / "docs/serving.md").read_text()):
                clients = [block[1] for block in blocks(text, "python") if "base_url" in block[1]]
                exec("".join(clients).replace("http://127.0.0.1:8080", server.url), {})
                assert "Paris" in capsys.readouterr().out


def test_no_extra(install):
    with install(None) as user:
        user.take_model("granite.gguf")
        assert all(user.run_commands("README.md", "gatefuse"))
        user.take_model()
        assert user.run_examples("docs/python.md", "PyTorch") > 0
        # What is missing is named with its bounds, so that this advice gives a working install.
        advice = user.run("bash", "-c", "! gatefuse-llm run model.gguf hello 2>&1").partition("with: ")[2]
        user.run("bash", "-c", advice)
        assert "Paris" in user.run("gatefuse-llm", "run", MODELS / REAL[0], QUESTION, "--temperature", "0")


def test_torch(install):
    with install("torch") as user:
        user.take_model()
        assert user.run_examples("docs/python.md", "transformers") > 0
        shutil.copytree(ROOT / "examples", user.folder / "examples")
        user.run_commands("docs/python.md", "torchrun")


def test_transformers(install):
    program = f"""import gatefuse.torch
model, tokenizer = gatefuse.torch.load_gguf("model.gguf")
messages = [{{"role": "user", "content": {QUESTION!r}}}]
prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
print(tokenizer.decode(model.generate(**prompt, max_new_tokens=16)[0]))"""
    with install("transformers") as user:
        user.take_model()
        assert user.run_examples("docs/python.md") > 0
        for name in REAL:
            user.take_model(name)
            assert "Paris" in user.run("python", "-c", program)
        user.run_examples("README.md", "Serving")


def test_peft(install):
    with install("peft,llm") as user:
        user.take_model()
        assert user.run_examples("docs/lora.md") > 0
        printed = user.run("python", "-I", ROOT / "tests/installs/fine_tuning.py", MODELS / "granite.gguf")
        losses = json.loads(printed.splitlines()[-1])
        assert losses["packed"][-1] < 0.7 * losses["packed"][0]
        assert losses["packed"] == pytest.approx(losses["decoded"], rel=0.05)
        user.take_model("smollm2.gguf")
        shutil.copy(ROOT / "LICENSE", user.folder / "text.txt")
        shutil.copytree(ROOT / "examples", user.folder / "examples")
        for program in ("python", "gatefuse-llm"):
            assert all(user.run_commands("docs/lora.md", program))


def test_diffusers(install):
    with install("diffusers") as user:
        write_flux_folder(user.folder / "flux").rename(user.folder / "flux.gguf")
        save_file(random_lora("flux"), user.folder / "style.safetensors")
        assert user.run_examples("docs/diffusion.md") > 0
