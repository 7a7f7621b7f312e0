"""Says how to install what a part of the package lacks."""

import re
import shlex
from importlib import metadata
from importlib.util import find_spec

FOR_TEXT = ("huggingface_hub", "jinja2", "llguidance", "safetensors", "tokenizers", "tqdm")
FOR_SERVING = ("httptools", "prometheus_client", "pydantic", "starlette", "uvicorn")


def _with_bounds(package: str) -> str:
    """As the package's own metadata asks for it: a bare name could bring a release that does not work."""
    try:
        listed = metadata.requires("gatefuse") or []
    except metadata.PackageNotFoundError:  # it runs from a build folder
        listed = []
    pattern = re.compile(rf"{package.replace('_', '[-_]')}(?![\w-])([^;]*)", re.IGNORECASE)
    return package + next((found[1].strip() for line in listed if (found := pattern.match(line))), "")


def require(part: str, *packages: str) -> None:
    if missing := [_with_bounds(package) for package in packages if find_spec(package) is None]:
        raise ImportError(f"{part} lacks packages; add them with: pip install {shlex.join(missing)}")
