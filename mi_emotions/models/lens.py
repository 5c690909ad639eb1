"""What differs between a transformers model, a `TransformerBridge` and a `HookedTransformer`.

A `network` is a transformers model. A `lens` is either of the other two, which are TransformerLens's.
"""

import copy
from itertools import chain
from typing import Any

import torch
from accelerate import init_empty_weights
from jaxtyping import Float
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedModel

from mi_emotions.errors import InputError, first_line
from mi_emotions.models import hardware, private

LIBRARIES = ("transformers.", "transformer_lens.", "mi_emotions.", "accelerate.", "torch.nn.modules.")
"""Hooks from these modules are part of how a model runs."""


def sharing_weights(network: nn.Module) -> Any:
    """Return a copy on the same weights, which takes no memory of its own. Its modules can be changed freely."""
    shared_tensors = {id(tensor): tensor for tensor in chain(network.parameters(), network.buffers())}
    return copy.deepcopy(network, shared_tensors).eval()


def with_eager_attention(network: nn.Module) -> Any:
    """Return a copy on the same weights that uses eager attention.

    That is the attention which defines a model. The faster kinds may leave something out, such as Gemma 2's soft cap.
    """
    twin = sharing_weights(network)
    twin.set_attn_implementation("eager")
    return twin


def text_tower(network: PreTrainedModel) -> Any:
    """Return a multimodal model's language model alone, on the same weights, and any other model as it is."""
    text_config = network.config.get_text_config()
    if text_config is network.config:
        return network
    with init_empty_weights():
        tower = AutoModelForCausalLM.from_config(copy.deepcopy(text_config), trust_remote_code=False)
    setattr(tower, tower.base_model_prefix, network.get_decoder())
    tower.config = tower.base_model.config
    tower.generation_config = network.generation_config
    tower.set_output_embeddings(network.get_output_embeddings())
    return tower.eval()


def switches(network: nn.Module) -> list[tuple[str, ...]]:
    """Return all that is not a weight and could change what the modules compute.

    That is each module's class and its plain attributes, such as whether an adapter is on.
    """
    entries: list[tuple[str, ...]] = []
    for name, module in network.named_modules():
        entries.append((name, type(module).__qualname__))
        is_standard = type(module).__module__.startswith(("torch.", "transformers."))
        for attribute, value in vars(module).copy().items():  # another thread may open a `steer` block
            is_bookkeeping = attribute.startswith("_" if is_standard else "_forward_")
            if is_bookkeeping or attribute in ("training", "name_or_path"):
                continue
            if _is_plain(value):
                entries.append((name, attribute, str(value)))
    return entries


def _is_plain(value: object) -> bool:
    """Whether a value is a number or a text, or a collection of at least one and of nothing else."""
    if isinstance(value, dict):
        items = value.values()
    elif isinstance(value, list | tuple):
        items = value
    else:
        items = [value]
    return bool(items) and all(isinstance(item, int | float | str) for item in items)


def bridge(network: Any, name: str) -> Any:
    """Return a `TransformerBridge` on the network's weights, and leave the network as it was.

    Compatibility mode stays off: it centres the weights, and directions would no longer fit the plain model.
    """
    from transformer_lens.model_bridge.sources import build_bridge_from_module  # a checked model may never need it

    try:
        twin = with_eager_attention(network)
        return build_bridge_from_module(twin, type(twin).__name__, hf_config=twin.config, model_name=name)
    except Exception as failure:  # an adapter of TransformerLens fails in its own way on a model that it does not fit
        if hardware.is_out_of_memory(failure):
            raise
        raise cannot_run(network, name, failure) from failure


def cannot_run(network: PreTrainedModel, name: str, failure: Exception) -> InputError:
    """Return the error that tells a user why TransformerLens failed on this network."""
    blocks = next((part for part in network.get_decoder().children() if isinstance(part, nn.ModuleList)), ())
    wrapped_blocks = [block for block in blocks if not type(block).__module__.startswith("transformers.")]
    if wrapped_blocks:
        wrapper = type(wrapped_blocks[0]).__name__
        reason = f"a block is wrapped in {wrapper}. Take the wrapper off, and use a hook instead."
    elif "Unsupported architecture" in str(failure):
        reason = f"it has no adapter for the architecture {network.config.get_text_config().model_type}."
    else:
        reason = first_line(failure)
    return InputError(f"TransformerLens cannot run {name}: {reason}")


def unbridged(lens: Any) -> Any | None:
    """Return the transformers model inside a user's bridge, rebuilt on the same weights.

    The result is None for a `HookedTransformer`, and for a bridge whose weights are no longer the model's own.
    """
    original = getattr(lens, "original_model", None)
    if original is None or getattr(lens, "compatibility_mode", False):
        return None
    with init_empty_weights(include_buffers=False):
        network = type(original)(copy.deepcopy(original.config))
    bridged_tensors = chain(
        original.named_parameters(remove_duplicate=False), original.named_buffers(remove_duplicate=False)
    )
    tensors = {name.replace("._original_component", ""): tensor for name, tensor in bridged_tensors}
    for name, _ in [*network.named_parameters(remove_duplicate=False), *network.named_buffers()]:
        if name not in tensors:
            return None
        module_name, _, attribute = name.rpartition(".")
        setattr(network.get_submodule(module_name), attribute, tensors[name])
    return network.eval()


def user_hooks(module: nn.Module) -> list[Any]:
    """Return the hooks that a user has put on this model, and any `forward` that they have replaced.

    The libraries' hooks and ours do not count.
    """
    hooks = []
    for part in module.modules():
        lens_hooks = getattr(part, "fwd_hooks", None)
        if lens_hooks:
            hooks += lens_hooks
        candidates = private.forward_hooks(part)
        if "forward" in vars(part):
            candidates.append(part.forward)
        for hook in candidates:
            if not getattr(hook, "__module__", "").startswith(LIBRARIES):
                hooks.append(hook)
    return hooks


def stop_ids(model: nn.Module, tokenizer: Any) -> frozenset[int]:
    """Return the ids that end a reply: those of the generation config, and the tokenizer's end of text.

    A `HookedTransformer` has no such config, so the token that the template puts at the end of a reply counts too.
    """
    network = getattr(model, "original_model", model)
    generation_config = getattr(network, "generation_config", None)
    configured = getattr(generation_config, "eos_token_id", None)
    configured_ids = configured if isinstance(configured, list) else [configured]
    stops = {tokenizer.eos_token_id, *configured_ids}
    if tokenizer.chat_template:
        stops |= _reply_end_ids(tokenizer)
    return frozenset(stops - {None})


def _reply_end_ids(tokenizer: Any) -> set[int]:
    """Return the id of any special token that the chat template puts right after a reply."""
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    rendered = tokenizer.apply_chat_template(turns, tokenize=False)
    _, _, after_bracket = rendered.rpartition("b<")
    ending = f"<{after_bracket}"
    return {
        token_id
        for token_id, token in tokenizer.added_tokens_decoder.items()
        if token.special and ending.startswith(token.content)
    }


def unembedding(lens: Any) -> Float[Tensor, "vocab d_model"]:
    """Return the unembedding matrix, without the final norm's gain, which is `final_gain`."""
    original = getattr(lens, "original_model", None)
    if original is None:
        return lens.W_U.T.detach()
    head = original.get_output_embeddings()
    head = getattr(head, "original_component", head)
    if hardware.is_plain_linear(head):
        return head.weight.detach()
    # Any other head is measured: the logits of each basis vector, less those of a last row of zeros.
    with torch.no_grad():
        basis_then_zeros = torch.eye(lens.cfg.d_model + 1, lens.cfg.d_model).to(original.get_input_embeddings().weight)
        logits = head(basis_then_zeros)
        return (logits[:-1] - logits[-1]).T


def final_gain(lens: Any) -> Float[Tensor, " d_model"]:
    """Return what the final norm multiplies each dimension by. It is measured, since Gemma stores the gain less one."""
    parameter = next(chain(lens.ln_final.parameters(), lens.parameters()))
    # Alternating signs are normalised already, and the difference between the two outputs cancels any bias.
    signs = parameter.new_ones(1, 1, lens.cfg.d_model)
    signs[..., ::2] = -1
    output = lens.ln_final(signs).detach().float().cpu()
    opposite_output = lens.ln_final(-signs).detach().float().cpu()
    return ((output - opposite_output) / (2 * signs.float().cpu())).flatten()
