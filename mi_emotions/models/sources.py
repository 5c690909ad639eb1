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
"""The endings of the files from which a folder's revision is hashed."""


@dataclass(frozen=True)
class Source:
    """The files of a model or an adapter, in a folder of the user's or in the hub's cache."""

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
        """Return the transformers config of the model, or of an adapter's base model."""
        from transformers import AutoConfig  # which imports torch

        if self.base:
            return self.base.config()
        return self._read(AutoConfig, self.folder)

    def is_multimodal(self) -> bool:
        """Whether the language model is only one part of what the files hold."""
        config = self.config()
        return config.get_text_config() is not config

    def file(self, name: str, may_download: bool = True) -> Path | None:
        """Return the path of one of the model's files, if it has it. The hub is asked only until it has answered."""
        if self.on_hub and may_download and try_to_load_from_cache(self.location, name, revision=self.revision) is None:
            with suppress(OSError, EntryNotFoundError):
                hf_hub_download(self.location, name, revision=self.revision)
        path = self.folder / name
        return path if path.exists() else None

    def pretrained(self, loader: Any, **options: Any) -> Any:
        """Return what `loader.from_pretrained` loads from this source. The hub is asked only if files are missing."""
        if self.on_hub and not self._is_downloaded():
            return self._read(loader, self.name, revision=self.revision, **options)
        return self._read(loader, self.folder, **options)

    def _is_downloaded(self) -> bool:
        """Whether the folder holds all the weights and a vocabulary."""
        shards = list(self.folder.glob("model-*-of-*.safetensors"))
        has_all_shards = False
        if shards:
            _, _, shard_count = shards[0].stem.rpartition("-")
            has_all_shards = len(shards) == int(shard_count)
        has_weights = has_all_shards or (self.folder / "model.safetensors").exists()
        vocabulary_files = ("tokenizer.json", "tokenizer.model", "vocab.*")
        has_vocabulary = any(any(self.folder.glob(pattern)) for pattern in vocabulary_files)
        return has_weights and has_vocabulary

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
        return _locate_folder(model, folder, revision)
    return _locate_on_hub(name, revision)


def _locate_folder(model: str, folder: Path, revision: str | None) -> Source:
    """Return the source in the folder that the user named `model`. Its revision is a hash of its files and base."""
    if not any((folder / file).exists() for file in ("config.json", ADAPTER)):
        raise InputError(f"The folder {model} holds no config.json, so it is not a transformers model.")
    base = _base_of(folder)
    files = sorted(path for path in folder.iterdir() if path.suffix in MODEL_FILES)
    folder_revision = file_digest(*files)
    if base:
        folder_revision = digest(folder_revision, base.revision)
    if revision not in (None, folder_revision):
        raise InputError(f"The files in {model} have revision {folder_revision}, not the {revision} asked for.")
    return Source(location(model), folder_revision, folder, on_hub=False, base=base)


def _locate_on_hub(name: str, revision: str | None) -> Source:
    """Return the source of a hub model. Only its config is downloaded, and only if that is not in the cache."""
    try:
        config_path = try_to_load_from_cache(name, "config.json", revision=revision)
        if not isinstance(config_path, str):
            config_path = hf_hub_download(name, "config.json", revision=revision)
    except (OSError, ValueError) as error:
        raise InputError(_why_not_found(name, error)) from error
    snapshot = Path(config_path).parent  # the cache names this folder after the commit
    return Source(name, snapshot.name, snapshot, on_hub=True)


def _base_of(folder: Path) -> Source | None:
    """Return the source of the base model of the adapter in a folder, or None if the folder holds no adapter."""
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
            adapter_config = json.loads((folder / ADAPTER).read_bytes())
        except ValueError as error:
            raise InputError(f"{ADAPTER} is damaged.") from error
        base_name = adapter_config.get("base_model_name_or_path")
        if not base_name:
            raise InputError(f"It is not named. Give it as base_model_name_or_path in {ADAPTER}.")
        if (Path(base_name).expanduser() / ADAPTER).exists():
            raise InputError("It is an adapter too. Merge that one into its own base first.")
        return locate(base_name, adapter_config.get("revision"))


def _why_not_found(name: str, error: Exception) -> str:
    """Return the message that tells a user why the hub gave no config for this name, and what to do."""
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
    within_reach = "" if isinstance(error, RepositoryNotFoundError | ValueError) else " within reach"
    return f"Unknown model {name!r}: not a folder, a hub id{within_reach} or an alias ({', '.join(ALIASES)})."
