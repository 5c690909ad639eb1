"""`load`: from a name, a folder or a live model to a `Model`."""

import copy
import os
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import AutoModelForCausalLM, PreTrainedModel

from mi_emotions.errors import InputError, first_line
from mi_emotions.models import hardware, lens
from mi_emotions.models.aliases import DEFAULT_MODEL, location
from mi_emotions.models.model import Model
from mi_emotions.models.sources import Source, locate
from mi_emotions.store import rank

AnyModel = Model | str | os.PathLike[str] | torch.nn.Module
HEADROOM = 1.25
"""Memory needed to run a model, as a multiple of its weights."""


def load(
    model: AnyModel = DEFAULT_MODEL,
    *,
    device: str = "auto",
    dtype: str | torch.dtype = "auto",
    revision: str | None = None,
    tokenizer: Any = None,
) -> Model:
    """Load a model by name, or wrap one that is already loaded.

    Args:
        model: An alias, a hub id or a folder; or a live transformers model, `TransformerBridge` or
            `HookedTransformer`, which keeps its device and dtype and is left as it was.
        device: `auto`, `cpu`, `cuda`, `cuda:1` or `mps`.
        dtype: `auto` is bfloat16 where both the checkpoint and the hardware have it, and otherwise float32.
        revision: A commit, tag or branch of a hub model.
        tokenizer: For a live model that does not say where its own is.

    Example:
        >>> model = me.load("smollm2-360m", dtype="float32")
    """
    if isinstance(model, Model):
        return model
    if isinstance(model, str | os.PathLike):
        return load_source(locate(os.fspath(model), revision), device, hardware.dtype_name(dtype), tokenizer)
    if (device, dtype, revision) != ("auto", "auto", None):
        raise InputError("A live model keeps its own device, dtype and revision: move or cast it first.")
    if isinstance(model, PreTrainedModel):
        name = model.name_or_path or ""
        if tokenizer is None and not name:
            raise InputError("This model does not say where its tokenizer is: pass `tokenizer=`.")
        tokenizer = locate(name).tokenizer() if tokenizer is None else copy.deepcopy(tokenizer)
        wrapped = _wrap(lens.sharing_weights(model), tokenizer, location(name) or type(model).__name__, None)
        wrapped.follow(model)
        return wrapped
    return _from_lens(model, tokenizer)


def _from_lens(model: Any, tokenizer: Any) -> Model:
    if not hasattr(model, "hook_dict"):
        raise InputError(f"Cannot load a {type(model).__name__}: give a name, a folder or a language model.")
    tokenizer = model.tokenizer if tokenizer is None else tokenizer
    if tokenizer is None:
        raise InputError("This model has no tokenizer: pass `tokenizer=`.")
    name = location(model.cfg.tokenizer_name or model.cfg.model_name)
    return Model(model, lens.unbridged(model), copy.deepcopy(tokenizer), name, None)


def load_source(source: Source, device: str, dtype: str, tokenizer: Any = None, precise: bool = False) -> Model:
    """With dtype `auto`, a checkpoint stored in bfloat16 runs in it where the hardware has it, unless `precise`
    asks for float32. Whatever does not fit in float32 runs in bfloat16."""
    if dtype not in ("auto", *hardware.DTYPES):
        raise InputError(f"Unknown dtype {dtype!r}: use auto, {', '.join(hardware.DTYPES)}.")
    place = hardware.pick_device(device)
    chosen = hardware.DTYPES.get(dtype)
    if chosen is None:
        is_native = source.config().dtype == torch.bfloat16 and hardware.has_bfloat16(place)
        is_wanted = precise or not is_native
        chosen = torch.float32 if is_wanted and _fits_in_float32(source, device) else torch.bfloat16
    words = source.tokenizer() if tokenizer is None else copy.deepcopy(tokenizer)
    network, report = source.pretrained(
        AutoModelForCausalLM,
        dtype=chosen,
        device_map="auto" if len(_devices(device)) > 1 else place,
        use_safetensors=True,
        output_loading_info=True,
    )
    if report["missing_keys"]:
        raise InputError(f"{source.name} has no weights for {min(report['missing_keys'])}, so they would be random.")
    if any(weight.is_meta for weight in network.parameters()):
        raise InputError(f"{source.name} does not fit on these GPUs. Try dtype bfloat16, or device cpu.")
    model = _wrap(network, words, source.location, source.revision)
    model.asked_dtype = dtype
    if dtype == "auto" and chosen != torch.float32:
        as_loaded = model.key()

        def reload() -> Model | None:
            is_possible = model.key() == as_loaded and _fits_in_float32(source, device)
            return load_source(source, device, "float32", tokenizer) if is_possible else None

        model.reload_in_float32 = reload
    return model


def _wrap(network: Any, tokenizer: Any, name: str, revision: str | None) -> Model:
    if network.get_output_embeddings() is None or network.config.is_encoder_decoder:
        raise InputError(f"{name} is not a causal language model.")
    try:
        hooked = lens.bridge(network, name)
    except ValueError as error:
        raise InputError(f"TransformerLens cannot run {name}: {first_line(error)}") from error
    return Model(hooked, network, tokenizer, name, revision)


def _devices(device: str) -> list[torch.device]:
    """`auto` spreads one process over all GPUs. Under a launcher each process has one."""
    if device == "auto" and torch.cuda.device_count() > 1 and rank()[1] == 1:
        return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return [hardware.pick_device(device)]


def _fits_in_float32(source: Source, device: str) -> bool:
    with init_empty_weights():
        try:
            skeleton = AutoModelForCausalLM.from_config(source.config(), trust_remote_code=False)
        except ValueError as error:
            raise InputError(f"{source.name} is not a causal language model.") from error
        skeleton.tie_weights()
    return 4 * HEADROOM * skeleton.num_parameters() < sum(map(hardware.free_memory, _devices(device)))
