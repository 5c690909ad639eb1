"""`load`: from a name, a folder or a live model to a `Model`."""

import copy
import os
from contextlib import suppress
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedModel

from mi_emotions.errors import InputError, first_line
from mi_emotions.models import adapters, hardware, lens
from mi_emotions.models.agreement import relative_error, tolerance
from mi_emotions.models.aliases import DEFAULT_MODEL, location, public_name
from mi_emotions.models.model import Model
from mi_emotions.models.sources import Source, locate
from mi_emotions.models.tokenizing import load_tokenizer
from mi_emotions.store import rank

AnyModel = Model | str | os.PathLike[str] | torch.nn.Module
HEADROOM = 1.25
"""The memory that is needed to run a model, as a multiple of its weights."""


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
        model: An alias, a hub id, or the folder of a model or adapter; or a live transformers model, `PeftModel`,
            `TransformerBridge` or `HookedTransformer`, which keeps its device and dtype and is left as it was.
        device: `auto`, `cpu`, `cuda`, `cuda:1` or `mps`.
        dtype: `auto` is bfloat16 where both the checkpoint and the hardware have it, and otherwise float32.
        revision: A commit, tag or branch of a hub model.
        tokenizer: The tokenizer to use, for a live model that does not say where its own is.

    Example:
        >>> model = me.load("smollm2-360m", dtype="float32")
    """
    if isinstance(model, Model):
        return model
    if isinstance(model, str | os.PathLike):
        source = locate(os.fspath(model), revision)
        return _bridged(load_source(source, device, hardware.dtype_name(dtype), tokenizer))
    if (device, dtype, revision) != ("auto", "auto", None):
        raise InputError("A live model keeps its own device, dtype and revision: move or cast it first.")
    if hasattr(model, "get_base_model"):
        model = _unwrap_peft(model)
    if isinstance(model, PreTrainedModel):
        return _from_transformers(model, tokenizer)
    return _from_lens(model, tokenizer)


def _from_transformers(network: PreTrainedModel, tokenizer: Any) -> Model:
    """Wrap a copy of a live transformers model, which shares its weights and follows later changes to it."""
    name = network.name_or_path or ""
    class_name = type(network).__name__
    _require_runnable(network, public_name(name or class_name))
    if tokenizer is None and not name:
        raise InputError("This model does not say where its tokenizer is: pass `tokenizer=`.")
    own_tokenizer = load_tokenizer(locate(name)) if tokenizer is None else copy.deepcopy(tokenizer)
    model = _wrap(lens.sharing_weights(network), own_tokenizer, location(name) or class_name, revision=None)
    model.follow(network)
    return _bridged(model)


def _from_lens(model: Any, tokenizer: Any) -> Model:
    """Wrap a live `TransformerBridge` or `HookedTransformer`."""
    if not hasattr(model, "hook_dict"):
        raise InputError(f"Cannot load a {type(model).__name__}: give a name, a folder or a language model.")
    if tokenizer is None and model.tokenizer is None:
        raise InputError("This model has no tokenizer: pass `tokenizer=`.")
    own_tokenizer = copy.deepcopy(model.tokenizer if tokenizer is None else tokenizer)
    if tokenizer is None and own_tokenizer.name_or_path:
        # TransformerLens makes a tokenizer add a BOS that it never had.
        with suppress(InputError):
            original = load_tokenizer(locate(own_tokenizer.name_or_path))
            own_tokenizer.backend_tokenizer.post_processor = original.backend_tokenizer.post_processor
    network = lens.unbridged(model)
    name = model.cfg.tokenizer_name or model.cfg.model_name
    return Model(model, network, own_tokenizer, location(name), revision=None)


def _unwrap_peft(model: Any) -> Any:
    """Return the transformers model inside a `PeftModel`. It holds the adapters, unless they are learned prompts."""
    for config in model.peft_config.values():
        adapters.require_adapter_of_weights(config)
    return model.get_base_model()


def _require_runnable(network: torch.nn.Module, name: str) -> None:
    """Refuse a network whose weights are offloaded or in 8 bits. Call this before anything is copied or run."""
    if any(weight.is_meta for weight in network.parameters()):
        raise InputError(f"Some weights of {name} are offloaded. It must fit whole: try dtype bfloat16, or device cpu.")
    if any(type(weight).__name__ == "Int8Params" for weight in network.parameters()):
        raise InputError(
            f"{name} is in bitsandbytes's 8 bits, whose layers change their weights as they run, and so cannot be "
            "shared. Load it in bfloat16 or in 4 bits."
        )


def load_source(source: Source, device: str, dtype: str, tokenizer: Any = None, precise: bool = False) -> Model:
    """Load the model and tokenizer that a source's files hold. A `tokenizer` that is given replaces the source's.

    With dtype `auto`, a checkpoint stored in bfloat16 runs in it where the hardware has it, unless `precise` asks for
    float32. Whatever does not fit in float32 runs in bfloat16.
    """
    if dtype not in ("auto", *hardware.DTYPES):
        raise InputError(f"Unknown dtype {dtype!r}: use auto, {', '.join(hardware.DTYPES)}.")
    torch_device = hardware.pick_device(device)
    torch_dtype = hardware.DTYPES.get(dtype)
    if torch_dtype is None:
        is_bfloat16_native = source.config().dtype == torch.bfloat16 and hardware.has_bfloat16(torch_device)
        wants_float32 = precise or not is_bfloat16_native
        torch_dtype = torch.float32 if wants_float32 and _fits_in_float32(source, device) else torch.bfloat16

    own_tokenizer = load_tokenizer(source) if tokenizer is None else copy.deepcopy(tokenizer)
    has_several_gpus = len(_devices(device)) > 1
    is_spread = has_several_gpus and _bytes_needed(source, torch_dtype) > hardware.free_memory(torch_device)
    network = _read_network(source, own_tokenizer, torch_dtype, "auto" if is_spread else torch_device)

    revision = source.revision if tokenizer is None else None
    model = _wrap(network, own_tokenizer, source.location, revision)
    model.asked_dtype = dtype
    model.loaded_weights = model.weights_digest()
    if dtype == "auto" and torch_dtype != torch.float32:

        def reload() -> Model | None:
            if model.is_edited or not _fits_in_float32(source, device):
                return None
            return load_source(source, device, "float32", tokenizer)

        model.reload_in_float32 = reload
    return model


def _read_network(source: Source, tokenizer: Any, dtype: torch.dtype, device_map: str | torch.device) -> Any:
    """Return the transformers model in the source's files. An adapter is applied to the class it was trained on."""
    adapter = adapters.read_adapter(source) if source.base else {}
    adapts_multimodal_class = adapters.is_multimodal(adapter) and source.is_multimodal()
    base = source if source.base is None else source.base
    network, report = base.pretrained(
        AutoModelForImageTextToText if adapts_multimodal_class else _auto_class(source),
        dtype=dtype,
        device_map=device_map,
        use_safetensors=True,
        output_loading_info=True,
    )
    if report["missing_keys"]:
        raise InputError(f"{source.name} has no weights for {min(report['missing_keys'])}, so they would be random.")
    _require_runnable(network, source.name)
    if not adapter:
        return network
    trained_on = network if adapts_multimodal_class else _language_model(network, source.location)
    return adapters.apply_adapter(trained_on, source, adapter, tokenizer)


def _wrap(network: PreTrainedModel, tokenizer: Any, name: str, revision: str | None) -> Model:
    return Model(None, _language_model(network, name), tokenizer, name, revision)


def _language_model(network: PreTrainedModel, name: str) -> Any:
    """Return the network itself, or the text tower of a multimodal one, once that is seen to give the same logits."""
    if network.get_output_embeddings() is None or network.config.is_encoder_decoder:
        raise InputError(f"{name} is not a causal language model.")
    try:
        tower = lens.text_tower(network)
        ids = torch.arange(2, 6, device=network.device)[None]  # any few tokens will do
        error = 0.0
        if tower is not network:
            with torch.no_grad():
                error = relative_error(tower(ids).logits[0], network(ids).logits[0])
    except Exception as failure:  # each multimodal wrapper fails in its own way
        if hardware.is_out_of_memory(failure):
            raise
        raise lens.cannot_run(network, public_name(name), failure) from failure
    if error > tolerance(tower.dtype, tower.device):
        raise InputError(
            f"The language model inside {public_name(name)} answers otherwise alone, so it cannot be read."
        )
    return tower


def _bridged(model: Model) -> Model:
    """Build the model's `TransformerBridge` now, so that one that TransformerLens cannot run is refused at once."""
    model.lens  # noqa: B018
    return model


def _auto_class(source: Source) -> Any:
    """Return the class of transformers that loads this source: the one for causal language models, where it can."""
    is_only_multimodal = source.is_multimodal() and type(source.config()) not in MODEL_FOR_CAUSAL_LM_MAPPING
    return AutoModelForImageTextToText if is_only_multimodal else AutoModelForCausalLM


def _devices(device: str) -> list[torch.device]:
    """Return the devices that this process may use.

    `auto` spreads a model over all GPUs, if it does not fit on one. Under a launcher each process has one GPU.
    """
    if device == "auto" and torch.cuda.device_count() > 1:
        _, process_count = rank()
        if process_count == 1:
            return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return [hardware.pick_device(device)]


def _bytes_needed(source: Source, dtype: torch.dtype) -> float:
    """Return the memory that is needed to run the source's model in this dtype, without loading its weights."""
    with init_empty_weights():
        try:
            skeleton = _auto_class(source).from_config(source.config(), trust_remote_code=False)
        except ValueError as error:
            raise InputError(f"{source.name} is not a causal language model.") from error
        except ImportError as error:
            raise InputError(f"Cannot load {source.name}: {first_line(error)}") from error
        skeleton.tie_weights()
    return dtype.itemsize * HEADROOM * skeleton.num_parameters()


def _fits_in_float32(source: Source, device: str) -> bool:
    return _bytes_needed(source, torch.float32) < sum(map(hardware.free_memory, _devices(device)))
