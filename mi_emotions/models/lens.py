"""What differs between a transformers model, a `TransformerBridge` and a `HookedTransformer`."""

import copy
from itertools import chain
from typing import Any

import torch
from accelerate import init_empty_weights
from jaxtyping import Float
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from mi_emotions.errors import InputError, first_line
from mi_emotions.models import hardware, private

LIBRARIES = ("transformers.", "transformer_lens.", "mi_emotions.", "accelerate.", "torch.nn.modules.")
"""Hooks from these modules are part of how a model runs."""


def sharing_weights(network: Any) -> Any:
    """A copy that can be changed freely and takes no memory of its own."""
    same = {id(tensor): tensor for tensor in chain(network.parameters(), network.buffers())}
    return copy.deepcopy(network, same).eval()


def text_tower(network: Any) -> Any:
    """A multimodal model's language model alone, on the same weights. Any other model as it is."""
    if (config := network.config.get_text_config()) is network.config:
        return network
    with init_empty_weights():
        tower = AutoModelForCausalLM.from_config(copy.deepcopy(config), trust_remote_code=False)
    setattr(tower, tower.base_model_prefix, network.get_decoder())
    tower.config, tower.generation_config = tower.base_model.config, network.generation_config
    tower.set_output_embeddings(network.get_output_embeddings())
    return tower.eval()


def switches(network: nn.Module) -> list[Any]:
    """All that is not a weight and could change what the modules compute: each one's class and plain attributes, such
    as whether an adapter is on."""
    found: list[Any] = []
    for name, module in network.named_modules():
        found.append((name, type(module).__qualname__))
        is_standard = type(module).__module__.startswith(("torch.", "transformers."))
        for key, value in vars(module).items():
            if key in ("training", "name_or_path") or (is_standard and key.startswith("_")):
                continue
            if _is_plain(value):
                found.append((name, key, str(value)))
    return found


def _is_plain(value: Any) -> bool:
    """Whether it is a number or a text, or a collection of some."""
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
    return bool(items) and all(isinstance(item, int | float | str) for item in items)


def bridge(network: Any, name: str) -> Any:
    """Compatibility mode stays off: it centres the weights, and directions would no longer fit the plain model."""
    from transformer_lens.model_bridge.sources import build_bridge_from_module  # a checked model may never need it

    try:
        own = sharing_weights(network)
        own.set_attn_implementation("eager")
        return build_bridge_from_module(own, type(own).__name__, hf_config=own.config, model_name=name)
    except Exception as failure:  # an adapter of TransformerLens fails in its own way on a model that it does not fit
        if hardware.is_out_of_memory(failure):
            raise
        raise cannot_run(network, name, failure) from failure


def cannot_run(network: Any, name: str, failure: Exception) -> InputError:
    blocks = next((part for part in network.get_decoder().children() if isinstance(part, nn.ModuleList)), ())
    why = first_line(failure)
    if foreign := [block for block in blocks if not type(block).__module__.startswith("transformers.")]:
        why = f"a block is wrapped in {type(foreign[0]).__name__}. Take the wrapper off, and use a hook instead."
    elif "Unsupported architecture" in str(failure):
        why = f"it has no adapter for the architecture {network.config.get_text_config().model_type}."
    return InputError(f"TransformerLens cannot run {name}: {why}")


def unbridged(lens: Any) -> Any | None:
    """The transformers model inside a user's bridge, rebuilt on the same weights, if they are still its own."""
    inner = getattr(lens, "original_model", None)
    if inner is None or getattr(lens, "compatibility_mode", False):
        return None
    with init_empty_weights(include_buffers=False):
        network = type(inner)(copy.deepcopy(inner.config))
    named = chain(inner.named_parameters(remove_duplicate=False), inner.named_buffers(remove_duplicate=False))
    tensors = {name.replace("._original_component", ""): tensor for name, tensor in named}
    for name, _ in [*network.named_parameters(remove_duplicate=False), *network.named_buffers()]:
        if name not in tensors:
            return None
        owner, _, attribute = name.rpartition(".")
        setattr(network.get_submodule(owner), attribute, tensors[name])
    return network.eval()


def user_hooks(module: nn.Module) -> list[Any]:
    """The hooks that a user has put on this model, and any `forward` that they have replaced. The libraries' hooks and
    ours do not count."""
    hooks = []
    for part in module.modules():
        hooks += getattr(part, "fwd_hooks", None) or []
        replaced = [part.forward] if "forward" in vars(part) else []
        for hook in (*private.forward_hooks(part), *replaced):
            if not getattr(hook, "__module__", "").startswith(LIBRARIES):
                hooks.append(hook)
    return hooks


def stop_ids(model: Any, tokenizer: Any) -> frozenset[int]:
    """The generation config's stop ids and the tokenizer's. A `HookedTransformer` has no such config, so the
    token that its template puts at the end of a reply counts too."""
    config = getattr(getattr(model, "original_model", model), "generation_config", None)
    listed = getattr(config, "eos_token_id", None)
    stops = {tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])}
    if tokenizer.chat_template:
        turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
        ending = tokenizer.apply_chat_template(turns, tokenize=False).rpartition("b<")[2]
        stops |= {
            i
            for i, token in tokenizer.added_tokens_decoder.items()
            if token.special and f"<{ending}".startswith(token.content)
        }
    return frozenset(stops - {None})


def unembedding(lens: Any) -> Float[Tensor, "vocab d_model"]:
    """Without the final norm's gain, which is `final_gain`."""
    inner = getattr(lens, "original_model", None)
    if inner is None:
        return lens.W_U.T.detach()
    head = inner.get_output_embeddings()
    if hardware.is_plain_linear(head := getattr(head, "original_component", head)):
        return head.weight.detach()
    with torch.no_grad():
        probes = torch.eye(lens.cfg.d_model + 1, lens.cfg.d_model).to(inner.get_input_embeddings().weight)
        return ((logits := head(probes))[:-1] - logits[-1]).T


def final_gain(lens: Any) -> Float[Tensor, " d_model"]:
    """What the final norm multiplies each dimension by, measured, since Gemma stores the gain less one."""
    like = next(chain(lens.ln_final.parameters(), lens.parameters()))
    probe = like.new_ones(1, 1, lens.cfg.d_model)
    probe[..., ::2] = -1
    up, down = (lens.ln_final(x).detach().float().cpu() for x in (probe, -probe))
    return ((up - down) / (2 * probe.float().cpu())).flatten()
