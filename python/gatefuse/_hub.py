"""Finds the file behind `hf:OWNER/REPO`, and downloads it into Hugging Face's cache."""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from gatefuse import _native
from gatefuse._extras import require

Check = Callable[[_native.File], object]

# Without a request, the first of these that a repository has.
_USUAL_QUANTS = (
    "Q4_K_M",
    "Q8_0",
    "Q4_K_XL",
    "Q4_K_S",
    "Q4_0",
    "IQ4_XS",
    "MXFP4",
    "Q5_K_M",
    "Q6_K",
    "F16",
    "BF16",
)
_NAME = re.compile(r"hf:(?P<repository>[\w.-]+/[\w.-]+)(?::(?P<quant>.+)|/(?P<file>.+))?")
_PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
# Image encoders, calibration data and drafters lie beside a model, and are none.
_DRAFT = re.compile(r"(mtp|eagle3|dflash|dspark)[-_.]")
_COMPANION = re.compile(f"mmproj|imatrix|^{_DRAFT.pattern}", re.IGNORECASE)
# A first part's header holds the vocabulary, and so is much longer than those of the others.
_HEADER_READS = ((1 << 24, 1 << 20), (1 << 26, 1 << 24), (1 << 28, 1 << 26))


def _whole_models(names: Iterable[str]) -> dict[str, list[str]]:
    """The parts of each GGUF file that has them all, by its name without their numbers."""
    models: dict[str, list[str]] = {}
    for name in sorted(names):
        if name.lower().endswith(".gguf"):
            count = _PART.search(name)
            models.setdefault(_PART.sub("", name) + f"/{int(count[1]) if count else 1}", []).append(name)
    counted = ((*key.rpartition("/")[::2], parts) for key, parts in models.items())
    return {name: parts for name, count, parts in counted if len(parts) == int(count)}


def choose_files(names: Iterable[str], quant: str | None = None, file: str | None = None) -> list[str]:
    """All parts of the model with this quantization, or of this file, or else of the usual choice."""
    files = _whole_models(names)
    if file is not None:
        if _PART.sub("", file) not in files:
            raise ValueError(f"expected a GGUF file among {', '.join(files) or 'none'}, got {file}")
        return files[_PART.sub("", file)]
    models = [name for name in files if not _COMPANION.search(name.rpartition("/")[2])]
    # Within a name, such a word may also mean a model that has the drafter built in.
    models = [name for name in models if not _DRAFT.search(name)] or models
    if not models:
        raise ValueError("the repository has no GGUF file of a model; such names usually end in -GGUF")
    for ending in _USUAL_QUANTS if quant is None else [quant]:
        wanted = re.compile(rf"(^|[-_./]){re.escape(ending)}(\.gguf)?$", re.IGNORECASE)
        if matches := [name for name in models if wanted.search(name)]:
            return files[min(matches, key=len)]  # longer names are variants, as UD-Q4_K_M is of Q4_K_M
    if quant is None and len(models) == 1:
        return files[models[0]]
    raise ValueError(f"expected :QUANT to be the end of one of {', '.join(models)}, got {quant or 'none'}")


def _cached(repository: str, quant: str | None, file: str | None) -> str | None:
    """The choice among all that was downloaded, at whichever commits. The newest copy of it wins."""
    from huggingface_hub.constants import HF_HUB_CACHE

    # The client's own scan passes over a whole repository if one thing in it is missing.
    snapshots = Path(HF_HUB_CACHE, f"models--{repository.replace('/', '--')}").glob("snapshots/*")
    paths: dict[str, str] = {}
    for snapshot in sorted(snapshots, key=os.path.getmtime):
        names = (one.relative_to(snapshot).as_posix() for one in snapshot.rglob("*") if one.exists())
        for parts in _whole_models(names).values():
            paths |= {part: str(snapshot / part) for part in parts}
    try:
        return paths[choose_files(paths, quant, file)[0]]
    except ValueError:
        return None


def _first_bytes(url: str, count: int) -> tuple[bytes, int]:
    """And the size of the whole file."""
    import huggingface_hub as hub
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    size, start = hub.get_hf_file_metadata(url).size or 0, bytearray()
    headers = build_hf_headers() | {"Range": f"bytes=0-{count - 1}"}
    with hub.get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=60) as response:
        hub.hf_raise_for_status(response)
        for chunk in response.iter_bytes():
            start += chunk
            if len(start) >= count:  # a mirror may ignore the range
                break
    return bytes(start), size


def _headers(label: str, urls: list[str]) -> _native.File:
    for first, later in _HEADER_READS:
        starts = [_first_bytes(url, later if index else first) for index, url in enumerate(urls)]
        try:
            return _native.File.from_headers(label.encode(), starts)
        except EOFError:
            continue
    raise ValueError(f"{label}: expected a header of at most {_HEADER_READS[-1][0]} bytes")


def _download(name: re.Match[str], check: Check) -> str:
    import huggingface_hub as hub

    repository, quant, file = name.group("repository", "quant", "file")
    try:
        listing = hub.model_info(repository, timeout=30)
    except Exception:  # the client's errors share no class
        if cached := _cached(repository, quant, file):
            return cached
        raise
    try:
        parts = choose_files((one.rfilename for one in listing.siblings or []), quant, file)
    except ValueError as error:
        raise ValueError(f"{name[0]}: {error}") from None
    if not all(
        isinstance(hub.try_to_load_from_cache(repository, p, revision=listing.sha), str) for p in parts
    ):
        check(_headers(name[0], [hub.hf_hub_url(repository, part) for part in parts]))
    paths = [hub.hf_hub_download(repository, part) for part in parts]
    return str(paths[0])


def download(model: str, check: Check) -> str:
    """The local path. `check` gets the file's header first, and may refuse it before the rest is fetched."""
    name = _NAME.fullmatch(model)
    if name is None:
        raise ValueError(f"expected hf:OWNER/REPO, hf:OWNER/REPO:QUANT or hf:OWNER/REPO/FILE, got {model!r}")
    require(model, "huggingface_hub")
    try:
        return _download(name, check)
    except (ValueError, MemoryError, RuntimeError):
        raise
    except Exception as error:
        raise OSError(f"{model}: {error}") from error
