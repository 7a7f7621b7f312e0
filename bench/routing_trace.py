"""Writes the experts that a model chooses for some texts, for gatefuse-expert-policy to replay.

The texts follow each other in one context. The result is a .npy file of [tokens, layers, experts used].
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--tokens", type=int, default=1024, help="of each text")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    texts = [path.read_text(encoding="utf-8") for path in options.texts]
    ids = [token for text in texts for token in tokenizer.encode(text)[: options.tokens]]
    model = AutoModel.from_pretrained(options.model, dtype=torch.float32)
    chosen: list[torch.Tensor] = []

    def note(_: torch.nn.Module, __: object, outputs: tuple[torch.Tensor, ...]) -> None:
        chosen.append(next(values for values in outputs if values.dtype == torch.int64))

    for name, module in model.named_modules():
        if name.endswith(".router"):
            module.register_forward_hook(note)
    with torch.inference_mode():
        model(torch.tensor([ids]), use_cache=False)
    np.save(options.output, torch.stack(chosen, dim=1).float().numpy())


if __name__ == "__main__":
    main()
