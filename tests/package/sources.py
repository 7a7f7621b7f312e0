"""Copies of the checkout to install from."""

import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]


def output(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def copy_source(folder):
    """A build in the copy leaves nothing in the checkout."""
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "build", "__pycache__"))
    return folder


def git_address(folder):
    """Of a new repository, which holds what is not yet committed too."""
    copy_source(folder)
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*author, "commit", "--message=Source"]):
        output("git", *command, cwd=folder)
    commit = output("git", "rev-parse", "HEAD", cwd=folder).strip()
    return f"git+file://localhost{folder}@{commit}"  # older pips take no address without a host
