"""One interface for whatever reads the residual stream token by token: a pair of axes, probes or an SAE."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from jaxtyping import Float
from torch import Tensor

from mi_emotions.errors import InputError
from mi_emotions.models.model_id import ModelId, id_of
from mi_emotions.models.network import Network


class Reader(ABC):
    """Gives each token some named values, from its residual stream at one layer of one model."""

    what: ClassVar[str]
    """What an error calls it, as in "This set of probes"."""
    full_colour: ClassVar[float] = 4
    """The value at which a token is coloured at full strength."""

    @property
    @abstractmethod
    def owner(self) -> ModelId:
        """The model that it was made for, or carried to."""

    @abstractmethod
    def _owned_by(self, owner: ModelId) -> Self: ...

    @property
    @abstractmethod
    def read_layer(self) -> int:
        """The layer at whose input it reads."""

    @property
    @abstractmethod
    def names(self) -> Sequence[str]:
        """The name of each value."""

    @abstractmethod
    def read_tokens(self, residuals: Float[Tensor, "token d_model"]) -> Float[Tensor, "token name"]:
        """Each token's values."""

    @property
    @abstractmethod
    def caption(self) -> str:
        """A sentence that says what the values are, for a page that is coloured by them."""

    @property
    def failures(self) -> Mapping[str, str]:
        """For each value that failed its held-out test, the beginning of a sentence that says so."""
        return {}

    def grade_of(self, name: str) -> str:
        """A sentence on how well a value did on held-out text, if that was measured."""
        return ""

    @property
    def outside_grades(self) -> list[str]:
        """Any sentences on how well it did on texts that people wrote, which is measured for those that ship."""
        return []

    def shown(self, name: str) -> str:
        """A value's name as a page or a line shows it."""
        return name

    def on(self, model: Any) -> Self:
        """The same, for another checkpoint of the same shape. A result that uses it says where it came from."""
        return self._owned_by(id_of(model).carrying_from(self.owner))

    def require_fits(self, model: Network) -> None:
        """Refuse a model that it was neither made for nor carried to."""
        model.require_own(self.owner, self.what)

    def index(self, names: str | Sequence[str | int] | None = None) -> dict[str, int]:
        """The place of each of these values among all of them. The default is all, and letter case does not count."""
        places = {name: at for at, name in enumerate(self.names)}
        if names is None:
            return places
        wanted = [str(name).strip().lower() for name in ([names] if isinstance(names, str) else names)]
        for name in wanted:
            if name not in places:
                raise InputError(self._no_such(name))
        return {name: places[name] for name in wanted}

    def _no_such(self, name: str) -> str:
        return f"{self.what} has no {name!r}. It has: {', '.join(sorted(self.names))}."


@dataclass(frozen=True, eq=False)
class TokenColumns:
    """Some values of some readers, as the columns of a table with a row for each token."""

    parts: Sequence[tuple[Reader, Mapping[str, int]]] = ()
    """Each reader with its columns: their titles, and their places among that reader's values."""

    def adding(self, reader: Reader, names: Sequence[str | int] | None = None, prefix: str = "") -> "TokenColumns":
        """These columns, and then one for each of the reader's values that is named, or for all of them."""
        columns = {prefix + name: at for name, at in reader.index(names).items()}
        return TokenColumns([*self.parts, (reader, columns)])

    @property
    def titles(self) -> list[str]:
        return [title for _, columns in self.parts for title in columns]

    @property
    def layers(self) -> list[int]:
        return [reader.read_layer for reader, _ in self.parts]

    def read(self, residuals: Sequence[Float[Tensor, "token d_model"]]) -> Float[Tensor, "token column"]:
        """The value of each column, from the tokens' residual stream at each of `layers`."""
        values = [
            reader.read_tokens(at_layer.float().cpu())[:, list(columns.values())]
            for (reader, columns), at_layer in zip(self.parts, residuals, strict=True)
        ]
        return torch.cat(values, dim=-1)
