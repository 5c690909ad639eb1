"""The places in a model at which a backend reads and changes activations."""

from typing import Literal, NamedTuple

HookKind = Literal["resid_pre", "attn_out", "mlp_out"]


class HookSite(NamedTuple):
    """A hook point of one block, as TransformerLens names it. Where a user gives a layer, it means `resid_pre`."""

    layer: int
    kind: HookKind = "resid_pre"

    @property
    def hook_name(self) -> str:
        return f"blocks.{self.layer}.hook_{self.kind}"
