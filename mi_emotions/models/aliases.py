"""Short names for the instruction-tuned checkpoints."""

from pathlib import Path

ALIASES = {
    "gemma-3-1b": "google/gemma-3-1b-it",
    "llama-3.2-1b": "meta-llama/Llama-3.2-1B-Instruct",
    "qwen2.5-1.5b": "Qwen/Qwen2.5-1.5B-Instruct",
    "qwen2.5-3b": "Qwen/Qwen2.5-3B-Instruct",
    "smollm2-135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smollm2-360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "smollm2-1.7b": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
}
GATED = ("gemma-3-1b", "llama-3.2-1b")
DEFAULT_MODEL = "smollm2-360m"


def full_name(model: str) -> str:
    return ALIASES.get(model.lower(), model)


def short_name(model: str) -> str:
    """The name of a model's results folder: its alias, or the last part of its id or folder."""
    return model.lower() if model.lower() in ALIASES else Path(model).expanduser().absolute().resolve().name


def without_home(path: str) -> str:
    """A folder as a result may name it: the user's home is written as `~`."""
    return str("~" / Path(path).relative_to(Path.home())) if Path(path).is_relative_to(Path.home()) else path
