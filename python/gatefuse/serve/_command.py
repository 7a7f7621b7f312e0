"""gatefuse-llm serve."""

import argparse
import os
import re
from pathlib import Path

from gatefuse._advice import AdvisedError
from gatefuse._console import Console
from gatefuse._gguf import GGUFFile
from gatefuse.llm import Tokenizer
from gatefuse.llm._commands import _given, _Start
from gatefuse.llm._loading import Loading
from gatefuse.llm._settings import as_count
from gatefuse.serve import _listening
from gatefuse.serve._application import application
from gatefuse.serve._guard import Keys
from gatefuse.serve._sizing import sequences_for


def serve(options: argparse.Namespace, console: Console) -> int:
    # All that can be wrong with the flags comes out before the model is loaded.
    keys = options.api_key or os.environ.get(_listening.KEY_VARIABLE, "").split()
    Keys(keys)
    sizes = _given(options, ("sequences", "cache_tokens"), Loading)
    _given(options, ("queue",), lambda queue: as_count("queue", queue, 0))
    for origin in options.allow_origin:
        if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s]+", origin):
            advice = "$allow_origin takes one such as http://localhost:3000, without a path"
            raise AdvisedError(f"{origin!r} is no origin", advice)

    def prepare(tokenizer: Tokenizer, file: GGUFFile, loading: Loading) -> None:
        loading.cache_tokens = options.cache_tokens
        sizes["sequences"] = options.sequences or sequences_for(file, loading)

    with _listening.listen(options.host, options.port, bool(keys)) as listener:
        start = _Start(options, prepare)
        if start.tokenizer.has_template:
            start.tokenizer.encode_chat(
                [{"role": "user", "content": "Hello"}]
            )  # refuses one that cannot serve
        else:
            console.note("the file has no chat template, so only /v1/completions will answer")
        model = start.load(console, **sizes)
        name = options.name or re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", Path(os.fsdecode(start.path)).name)
        hosts = [options.host, *options.allow_host]
        app = application(
            model, name, keys=keys, hosts=hosts, origins=options.allow_origin, queue=options.queue
        )
        console.note(
            f"{name}: {model.sequences} requests at once, which share {model.cache_tokens} tokens of cache"
        )
        print(_listening.address_of(listener), flush=True)
        _listening.run(app, listener)
    return 0
