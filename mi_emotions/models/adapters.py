"""Apply a PEFT adapter from a folder, and prove that every one of its tensors was applied.

PEFT itself only warns when an adapter's keys do not match the model, and then runs the base model.
"""

import re
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from mi_emotions.errors import InputError, first_line
from mi_emotions.models import hardware
from mi_emotions.models.sources import ADAPTER_WEIGHTS, Source
from mi_emotions.models.tokenizing import load_tokenizer

PREFIX = "base_model.model."
"""What PEFT puts before each key, once for each time that the model was wrapped."""


def read_adapter(source: Source) -> dict[str, Tensor]:
    """The adapter's tensors, under the keys of a model that was wrapped once."""
    try:
        stored = load_file(source.folder / ADAPTER_WEIGHTS)
    except SafetensorError as error:
        raise InputError(f"The {ADAPTER_WEIGHTS} of {source.name} is damaged.") from error
    if not stored:
        raise InputError(f"The {ADAPTER_WEIGHTS} of {source.name} holds no tensor, so it would change nothing.")
    return {re.sub(f"^({re.escape(PREFIX)})*", PREFIX, key, count=1): tensor for key, tensor in stored.items()}


def is_multimodal(tensors: dict[str, Tensor]) -> bool:
    """Whether the adapter was trained on a multimodal class, and not on its language model alone."""
    return any(".language_model." in key for key in tensors)


def apply_adapter(network: Any, source: Source, tensors: dict[str, Tensor], tokenizer: Any) -> Any:
    """The network, changed in place, with the adapter's layers in it."""
    from peft import PeftConfig, PeftModel  # slow to import, and most runs have no adapter

    try:
        config = PeftConfig.from_pretrained(str(source.folder))
        require_adapter_of_weights(config)
        config.inference_mode = True
        _fit_vocabulary(network, source, tensors, tokenizer, config)
        with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
            save_file(tensors, Path(scratch, ADAPTER_WEIGHTS))
            adapted = PeftModel(network, config)
            report = adapted.load_adapter(scratch, "default")
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, RuntimeError) as error:
        if hardware.is_out_of_memory(error):
            raise
        cause = first_line(Exception(" ".join(str(error).split())))
        raise InputError(f"The adapter {source.name} does not fit its base model: {cause}") from error

    # PEFT saves some tensors under two keys, and then finds a place for only one of them.
    unapplied = [key for key in report.unexpected_keys if key not in tensors or not _holds(adapted, tensors[key])]
    if unapplied:
        raise InputError(
            f"The adapter {source.name} does not fit its base model, which has no place for {len(unapplied)} of its "
            f"{len(tensors)} tensors, such as {min(unapplied)}."
        )
    if report.missing_keys:
        raise InputError(
            f"The adapter {source.name} lacks {len(report.missing_keys)} of the tensors that its config calls for, "
            f"such as {min(report.missing_keys)}."
        )
    return adapted.get_base_model().eval()


def _holds(network: Any, tensor: Tensor) -> bool:
    return any(weight.shape == tensor.shape and weight.equal(tensor.to(weight)) for weight in network.parameters())


def require_adapter_of_weights(config: Any) -> None:
    """Refuse an adapter that acts through PEFT's wrapper, since we run only the transformers model inside that."""
    if getattr(config, "alora_invocation_tokens", None):
        raise InputError("This is an activated LoRA, which only PEFT's own wrapper switches on, so it cannot be run.")
    if config.is_prompt_learning:
        raise InputError(
            "This adapter is a learned prompt or prefix. Only adapters of weights, such as LoRA, can be run."
        )


@torch.no_grad()
def _fit_vocabulary(network: Any, source: Source, tensors: dict[str, Tensor], tokenizer: Any, config: Any) -> None:
    """Give the embeddings as many rows as they had in training, if tokens were added for it."""
    embeddings = [network.get_input_embeddings(), network.get_output_embeddings()]
    names = "|".join(name.rpartition(".")[2] for name, module in network.named_modules() if module in embeddings)
    saved = [
        len(tensor) for key, tensor in tensors.items() if re.search(rf"\.({names})\.(.*base_layer\.)?weight$", key)
    ]
    before = len(embeddings[0].weight)

    learned = getattr(config, "trainable_token_indices", None) or []
    if isinstance(learned, dict):
        learned = [token for tokens in learned.values() for token in tokens]
    rows = max(saved) if saved else max([before, *(token + 1 for token in learned)])

    assert source.base is not None
    first_without_row = max(rows, len(load_tokenizer(source.base))) if len(tokenizer) > rows else rows
    if unlearned := set(range(first_without_row, len(tokenizer))) - {tokenizer.pad_token_id}:
        raise InputError(
            f"The tokenizer of {source.name} adds {tokenizer.convert_ids_to_tokens(min(unlearned))!r}, but the adapter "
            "holds no embedding for it. Save it again with save_embedding_layers=True."
        )
    if rows != before:
        network.resize_token_embeddings(rows, mean_resizing=False)
        for module in (network.get_input_embeddings(), network.get_output_embeddings()):
            module.weight[before:] = 0  # transformers draws them at random
