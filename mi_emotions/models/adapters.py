"""Apply a PEFT adapter from a folder, and prove that every one of its tensors was applied.

PEFT itself only warns when an adapter's keys do not match the model, and then runs the base model.
"""

import re
import tempfile
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from mi_emotions.errors import InputError, first_line
from mi_emotions.models import hardware
from mi_emotions.models.sources import ADAPTER_WEIGHTS, Source
from mi_emotions.models.tokenizing import load_tokenizer

if TYPE_CHECKING:
    from peft import PeftConfig

PREFIX = "base_model.model."
"""What PEFT puts before each key, once for each time that the model was wrapped."""


def read_adapter(source: Source) -> dict[str, Tensor]:
    """Return the adapter's tensors, under the keys of a model that was wrapped once."""
    try:
        stored = load_file(source.folder / ADAPTER_WEIGHTS)
    except SafetensorError as error:
        raise InputError(f"The {ADAPTER_WEIGHTS} of {source.name} is damaged.") from error
    if not stored:
        raise InputError(f"The {ADAPTER_WEIGHTS} of {source.name} holds no tensor, so it would change nothing.")
    leading_prefixes = f"^({re.escape(PREFIX)})*"
    return {re.sub(leading_prefixes, PREFIX, key, count=1): tensor for key, tensor in stored.items()}


def is_multimodal(tensors: dict[str, Tensor]) -> bool:
    """Whether the adapter was trained on a multimodal class, and not on its language model alone."""
    return any(".language_model." in key for key in tensors)


def apply_adapter(network: Any, source: Source, tensors: dict[str, Tensor], tokenizer: Any) -> Any:
    """Put the adapter's layers into the transformers model, in place, and return that model.

    `tensors` come from `read_adapter`, and `tokenizer` is the adapter's. The adapter is refused unless each of its
    tensors finds a place in the model, and each place that its config calls for is filled.
    """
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
        on_one_line = " ".join(str(error).split())
        cause = first_line(Exception(on_one_line))
        raise InputError(f"The adapter {source.name} does not fit its base model: {cause}") from error

    _require_all_applied(adapted, source, tensors, report.unexpected_keys, report.missing_keys)
    return adapted.get_base_model().eval()


def _require_all_applied(
    adapted: nn.Module, source: Source, tensors: dict[str, Tensor], unexpected_keys: list[str], missing_keys: list[str]
) -> None:
    """Refuse an adapter with a tensor that the model has no place for, or without one that its config calls for."""
    # PEFT saves some tensors under two keys, and then finds a place for only one of them.
    unapplied = [key for key in unexpected_keys if key not in tensors or not _holds(adapted, tensors[key])]
    if unapplied:
        raise InputError(
            f"The adapter {source.name} does not fit its base model, which has no place for {len(unapplied)} of its "
            f"{len(tensors)} tensors, such as {min(unapplied)}."
        )
    if missing_keys:
        raise InputError(
            f"The adapter {source.name} lacks {len(missing_keys)} of the tensors that its config calls for, "
            f"such as {min(missing_keys)}."
        )


def _holds(network: nn.Module, tensor: Tensor) -> bool:
    """Whether one of the network's weights equals the tensor."""
    return any(weight.shape == tensor.shape and weight.equal(tensor.to(weight)) for weight in network.parameters())


def require_adapter_of_weights(config: "PeftConfig") -> None:
    """Refuse an adapter that acts through PEFT's wrapper, since we run only the transformers model inside that."""
    if getattr(config, "alora_invocation_tokens", None):
        raise InputError("This is an activated LoRA, which only PEFT's own wrapper switches on, so it cannot be run.")
    if config.is_prompt_learning:
        raise InputError(
            "This adapter is a learned prompt or prefix. Only adapters of weights, such as LoRA, can be run."
        )


@torch.no_grad()
def _fit_vocabulary(
    network: Any, source: Source, tensors: dict[str, Tensor], tokenizer: Any, config: "PeftConfig"
) -> None:
    """Give the embeddings as many rows as they had in training, if tokens were added for it."""
    saved_row_counts = _saved_row_counts(network, tensors)
    base_rows = len(network.get_input_embeddings().weight)
    rows_for_trained_tokens = [token + 1 for token in _trained_tokens(config)]
    rows = max(saved_row_counts) if saved_row_counts else max([base_rows, *rows_for_trained_tokens])

    _require_rows_for_added_tokens(source, tokenizer, rows)
    if rows != base_rows:
        network.resize_token_embeddings(rows, mean_resizing=False)
        for module in (network.get_input_embeddings(), network.get_output_embeddings()):
            module.weight[base_rows:] = 0  # transformers draws them at random


def _saved_row_counts(network: Any, tensors: dict[str, Tensor]) -> list[int]:
    """Return the number of rows of each whole embedding or unembedding matrix that the adapter holds."""
    embeddings = [network.get_input_embeddings(), network.get_output_embeddings()]
    names = "|".join(path.rpartition(".")[2] for path, module in network.named_modules() if module in embeddings)
    embedding_key = rf"\.({names})\.(.*base_layer\.)?weight$"
    return [len(tensor) for key, tensor in tensors.items() if re.search(embedding_key, key)]


def _trained_tokens(config: "PeftConfig") -> list[int]:
    """Return the ids of the tokens whose embeddings were trained one by one. A config may list them by module."""
    indices = getattr(config, "trainable_token_indices", None)
    if not indices:
        return []
    if isinstance(indices, dict):
        return [token for tokens in indices.values() for token in tokens]
    return indices


def _require_rows_for_added_tokens(source: Source, tokenizer: Any, rows: int) -> None:
    """Refuse an adapter whose tokenizer adds a token, other than padding, beyond the embeddings' `rows`."""
    assert source.base is not None
    first_added_without_row = rows
    if len(tokenizer) > rows:
        # The base model's own tokenizer may have tokens without a row, which the adapter did not add.
        first_added_without_row = max(rows, len(load_tokenizer(source.base)))
    unlearned = set(range(first_added_without_row, len(tokenizer))) - {tokenizer.pad_token_id}
    if unlearned:
        raise InputError(
            f"The tokenizer of {source.name} adds {tokenizer.convert_ids_to_tokens(min(unlearned))!r}, but the adapter "
            "holds no embedding for it. Save it again with save_embedding_layers=True."
        )
