"""Trains a LoRA on a text for a few steps, while the model's weights stay packed.

    python examples/fine_tune.py model.gguf text.txt adapter
    gatefuse-llm run model.gguf --lora adapter "..."

It needs the extra `peft`.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import Trainer, TrainingArguments, set_seed

from gatefuse.torch import load_gguf


def fine_tune(model: Any, ids: list[int], folder: Path, steps: int, length: int, rate: float) -> list[float]:
    """Saves the adapter in the folder, and gives each step's loss."""
    set_seed(0)
    settings = LoraConfig(
        r=16, lora_alpha=32, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"], task_type="CAUSAL_LM"
    )
    pieces = [ids[first : first + length] for first in range(0, len(ids) - 1, length)]
    trainer = Trainer(
        get_peft_model(model, settings),
        TrainingArguments(
            str(folder),
            max_steps=steps,
            per_device_train_batch_size=1,
            learning_rate=rate,
            gradient_checkpointing=True,
            logging_steps=1,
            save_strategy="no",
            use_cpu=model.device.type == "cpu",
        ),
        train_dataset=[{"input_ids": piece, "labels": piece} for piece in pieces],
    )
    trainer.train()
    trainer.save_model()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a GGUF file, or an hf: name")
    parser.add_argument("text", type=Path, help="a file of text to learn")
    parser.add_argument("adapter", type=Path, help="the folder to save the adapter in")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--length", type=int, default=256, help="the tokens of one step")
    parser.add_argument("--learning-rate", type=float, default=2e-4)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    model, tokenizer = load_gguf(options.model, options.device)
    ids = tokenizer(options.text.read_text(encoding="utf-8"))["input_ids"]
    losses = fine_tune(model, ids, options.adapter, options.steps, options.length, options.learning_rate)
    print("losses:", " ".join(f"{loss:.3f}" for loss in losses))


if __name__ == "__main__":
    main()
