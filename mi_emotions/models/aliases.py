"""Short names for the instruction-tuned checkpoints."""

from pathlib import Path

ALIASES = {
    "gemma-3-1b": "google/gemma-3-1b-it",
    **{f"gemma-3-{size}b": f"google/gemma-3-{size}b-it" for size in (4, 12, 27)},
    "llama-3.2-1b": "meta-llama/Llama-3.2-1B-Instruct",
    "llama-3.2-3b": "meta-llama/Llama-3.2-3B-Instruct",
    "llama-3.1-8b": "meta-llama/Llama-3.1-8B-Instruct",
    "qwen2.5-1.5b": "Qwen/Qwen2.5-1.5B-Instruct",
    "qwen2.5-3b": "Qwen/Qwen2.5-3B-Instruct",
    **{f"qwen3-{size}b": f"Qwen/Qwen3-{size}B" for size in (0.6, 1.7, 4, 8)},
    "smollm2-135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smollm2-360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "smollm2-1.7b": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
}
GATED = [alias for alias in ALIASES if alias.startswith(("gemma", "llama"))]
"""The aliases of the models whose licence must be accepted on the hub before they can be downloaded."""
DEFAULT_MODEL = "smollm2-360m"


def full_name(model: str) -> str:
    """Return the hub id that an alias stands for, and any other name as it is."""
    return ALIASES.get(model.lower(), model)


def short_name(model: str) -> str:
    """Return the name of a model's results folder: its alias, or the last part of its id or folder."""
    if model.lower() in ALIASES:
        return model.lower()
    return Path(model).expanduser().absolute().resolve().name


def _is_a_path(name: str) -> bool:
    """Whether a name is written as a path, or is that of something on disk."""
    if name.startswith(("~", ".")) or Path(name).is_absolute():
        return True
    return bool(name) and Path(name).exists()


def location(model: str) -> str:
    """Return a model's hub id, or its folder's whole path with the user's home written as `~`."""
    if model.lower() in ALIASES or not _is_a_path(model):
        return full_name(model)
    path = Path(model).expanduser().resolve()
    home = Path.home().resolve()
    if path.is_relative_to(home):
        return str("~" / path.relative_to(home))
    return str(path)


def public_name(name: str) -> str:
    """Return the name as a shared file may give it: the whole of a hub id, but only the last part of a path."""
    return Path(name).name if _is_a_path(name) else name
