"""Finds the file behind `hf:OWNER/REPO[:QUANT]`, and downloads it into Hugging Face's cache."""

import pathlib
import re
from collections.abc import Iterable

from gatefuse._gguf import Path

_USUAL_QUANT = "Q4_K_M"
_PART = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)", re.IGNORECASE)


def choose_files(names: Iterable[str], quant: str | None) -> list[str]:
    """All parts of the one model with this quantization. Without one, Q4_K_M or the only model."""
    models: dict[str, list[str]] = {}
    for name in sorted(names):
        if name.lower().endswith(".gguf") and not re.search(
            "mmproj|imatrix", name.lower().rpartition("/")[2]
        ):
            models.setdefault(_PART.sub("", name), []).append(name)
    if not models:
        raise ValueError("the repository has no GGUF file")
    wanted = re.compile(rf"(^|[-_./]){re.escape(quant or _USUAL_QUANT)}(\.gguf)?$", re.IGNORECASE)
    matches = [name for name in models if wanted.search(name) or (quant is None and len(models) == 1)]
    if not matches:
        raise ValueError(f"expected the end of one of {', '.join(models)}, got {quant or _USUAL_QUANT}")
    # Longer names are variants, as UD-Q4_K_M is of Q4_K_M.
    return models[min(matches, key=len)]


def _download(repository: str, quant: str | None) -> str:
    import huggingface_hub as hub

    try:
        names = [file.rfilename for file in hub.model_info(repository).siblings or []]
    except Exception as error:  # the client's errors share no class
        # What was downloaded before still serves.
        try:
            folder = pathlib.Path(hub.snapshot_download(repository, local_files_only=True))
            cached = (file.relative_to(folder).as_posix() for file in folder.rglob("*"))
            return str(folder / choose_files(cached, quant or _USUAL_QUANT)[0])
        except (OSError, ValueError):
            raise error from None
    paths = [hub.hf_hub_download(repository, name) for name in choose_files(names, quant)]
    return str(paths[0])


def locate(model: Path) -> Path:
    if not isinstance(model, str) or not model.startswith("hf:"):
        return model
    named = re.fullmatch(r"hf:([\w.-]+/[\w.-]+)(?::(.+))?", model)
    if named is None:
        raise ValueError(f"expected hf:OWNER/REPO or hf:OWNER/REPO:QUANT, got {model!r}")
    try:
        return _download(named[1], named[2])
    except Exception as error:
        kind = ValueError if type(error) is ValueError else OSError
        raise kind(f"{model}: {error}") from error
