"""Find a model's files and its revision without loading its weights."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, GatedRepoError, RemoteEntryNotFoundError, RepositoryNotFoundError
from safetensors import SafetensorError

from mi_emotions.errors import InputError, blaming, first_line
from mi_emotions.files import digest, file_digest
from mi_emotions.models.aliases import ALIASES, GATED, full_name, location, public_name

ADAPTER = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
MODEL_FILES = {".safetensors", ".json", ".jinja", ".model", ".txt"}


@dataclass(frozen=True)
class Source:
    location: str
    """The hub id or the folder's path."""
    revision: str
    """The hub's commit, or a hash of the folder's files."""
    folder: Path
    on_hub: bool
    base: "Source | None" = None
    """For an adapter, the model that it adapts."""

    @property
    def name(self) -> str:
        return public_name(self.location)

    def config(self) -> Any:
        from transformers import AutoConfig  # which imports torch

        return self.base.config() if self.base else self._read(AutoConfig, self.folder)

    def file(self, name: str, may_download: bool = True) -> Path | None:
        """One of the model's files, if it has it. The hub is asked only until it has answered once."""
        if self.on_hub and may_download and try_to_load_from_cache(self.location, name, revision=self.revision) is None:
            with suppress(OSError, EntryNotFoundError):
                hf_hub_download(self.location, name, revision=self.revision)
        return self.folder / name if (self.folder / name).exists() else None

    def pretrained(self, loader: Any, **options: Any) -> Any:
        """`loader.from_pretrained`, which asks the hub only while files are missing."""
        if self.on_hub and not self._is_downloaded():
            return self._read(loader, self.name, revision=self.revision, **options)
        return self._read(loader, self.folder, **options)

    def _is_downloaded(self) -> bool:
        shards = list(self.folder.glob("model-*-of-*.safetensors"))
        all_shards = bool(shards) and len(shards) == int(shards[0].stem.rpartition("-")[2])
        weights = all_shards or (self.folder / "model.safetensors").exists()
        vocabulary = any(any(self.folder.glob(name)) for name in ("tokenizer.json", "tokenizer.model", "vocab.*"))
        return weights and vocabulary

    def _read(self, loader: Any, where: str | Path, **options: Any) -> Any:
        try:
            return loader.from_pretrained(where, trust_remote_code=False, **options)
        except (OSError, ValueError, SafetensorError, ImportError) as error:
            raise InputError(f"Cannot load {self.name}: {first_line(error)}") from error


def locate(model: str, revision: str | None = None) -> Source:
    """Resolve an alias, hub id or folder. A model that is already downloaded needs no network."""
    name = full_name(model)
    folder = Path(name).expanduser()
    if name == model and folder.is_dir():
        if not any((folder / file).exists() for file in ("config.json", ADAPTER)):
            raise InputError(f"The folder {model} holds no config.json, so it is not a transformers model.")
        base = _base_of(folder)
        found = file_digest(*sorted(path for path in folder.iterdir() if path.suffix in MODEL_FILES))
        found = digest(found, base.revision) if base else found
        if revision not in (None, found):
            raise InputError(f"The files in {model} have revision {found}, not the {revision} asked for.")
        return Source(location(model), found, folder, on_hub=False, base=base)
    try:
        config = try_to_load_from_cache(name, "config.json", revision=revision)
        if not isinstance(config, str):
            config = hf_hub_download(name, "config.json", revision=revision)
    except (OSError, ValueError) as error:
        raise InputError(_why_not(name, error)) from error
    snapshot = Path(config).parent
    return Source(name, snapshot.name, snapshot, on_hub=True)


def _base_of(folder: Path) -> Source | None:
    if not (folder / ADAPTER).exists():
        return None
    if any(folder.glob("model*.safetensors")):
        raise InputError(
            f"{folder.name} holds both a whole model and an adapter, which may or may not be merged into it already. "
            "Move the adapter's files to a folder of their own, and name the one that you mean."
        )
    if not (folder / ADAPTER_WEIGHTS).exists():
        raise InputError(f"{folder.name} has no {ADAPTER_WEIGHTS}. Pickled adapters are not read.")
    with blaming(f"The base model of the adapter {folder.name}"):
        try:
            about = json.loads((folder / ADAPTER).read_bytes())
        except ValueError as error:
            raise InputError(f"{ADAPTER} is damaged.") from error
        if not (name := about.get("base_model_name_or_path")):
            raise InputError(f"It is not named. Give it as base_model_name_or_path in {ADAPTER}.")
        if (Path(name).expanduser() / ADAPTER).exists():
            raise InputError("It is an adapter too. Merge that one into its own base first.")
        return locate(name, about.get("revision"))


def _why_not(name: str, error: Exception) -> str:
    if isinstance(error, GatedRepoError) or name in (ALIASES[alias] for alias in GATED):
        ungated = ", ".join(alias for alias in ALIASES if alias not in GATED)
        return (
            f"Cannot download {name}, a gated model. Accept its licence at https://huggingface.co/{name}, "
            f"then log in with `hf auth login`. These need neither: {ungated}."
        )
    if isinstance(error, RemoteEntryNotFoundError):
        return f"{name} has no config.json. If it is an adapter, download it with `hf download`, and name its folder."
    if name in ALIASES.values():
        return f"Cannot download {name}: the Hugging Face Hub is out of reach or refused it."
    doubt = "" if isinstance(error, RepositoryNotFoundError | ValueError) else " within reach"
    return f"Unknown model {name!r}: not a folder, a hub id{doubt} or an alias ({', '.join(ALIASES)})."
