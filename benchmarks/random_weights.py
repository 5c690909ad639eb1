"""Save random weights in the real shape of an alias, for timing a model that cannot be downloaded."""

from pathlib import Path

import torch
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer

from mi_emotions.models.aliases import ALIASES
from tests.tiny import real_config


def main(alias: str, folder: Path):
    """SmolLM2's tokenizer stands in, so that prompts have realistic lengths."""
    AutoModelForCausalLM.from_config(real_config(alias), dtype=torch.bfloat16).save_pretrained(folder)
    AutoTokenizer.from_pretrained(ALIASES["smollm2-135m"]).save_pretrained(folder)


if __name__ == "__main__":
    typer.run(main)
