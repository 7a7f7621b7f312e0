"""Usage: convert.py CONVERTER FOLDER...

Runs llama.cpp's converter on each folder, with the tests' small vocabulary in place of a tokenizer. It is a
program of its own because the converter brings its own version of the package gguf."""

import json
import runpy
import sys
from pathlib import Path

converter, *folders = map(Path, sys.argv[1:])
sys.path.insert(0, str(converter.parent))
program = runpy.run_path(str(converter))


def set_vocab(self):
    adders = {
        int: self.gguf_writer.add_uint32,
        str: self.gguf_writer.add_string,
        list: self.gguf_writer.add_array,
    }
    for key, value in json.loads((self.dir_model / "vocabulary.json").read_text()).items():
        adders[type(value)](key, value)


for folder in folders:
    settings = program["ModelBase"].load_hparams(folder, False)
    name = program["get_model_architecture"](settings, program["ModelType"].TEXT)
    model_class = program["get_model_class"](name)
    model_class.set_vocab = set_vocab
    sys.argv = [str(converter), str(folder), "--outtype", "f32", "--outfile", str(folder / "model.gguf")]
    sys.argv += ["--no-nextn"] * model_class.supports_mtp_export  # transformers saves no such head
    program["main"]()
