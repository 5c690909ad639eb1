"""The commands that work on what is already stored."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from mi_emotions.cli.app import command
from mi_emotions.errors import InputError
from mi_emotions.framework.study import Study
from mi_emotions.models.aliases import full_name, short_name


@command()
def compare(
    folders: Annotated[
        list[Path] | None, typer.Argument(help="Models' result folders. Default: all under --out.")
    ] = None,
    out: Annotated[Path, typer.Option(help="The root of the results, and of compare.html.")] = Path("results"),
) -> None:
    """Put several models' stored results on one page."""
    from mi_emotions.framework.comparison import write_comparison

    found = folders or sorted({record.parent.parent for record in out.glob("*/*/result.json")})
    print(f"Comparison: {write_comparison(found, out / 'compare.html')}")


@command("model", "out", "study")
def publish(
    study: Study,
    repo: Annotated[str, typer.Option(help="owner/name on the Hugging Face Hub.")],
    sae: Annotated[
        Path | None, typer.Option(help="The SAE's folder. Default: the one you trained, else saes/<model>.")
    ] = None,
    public: Annotated[bool, typer.Option("--public", help="Make the repository public.")] = False,
) -> None:
    """Upload an SAE to the Hugging Face Hub, privately unless asked otherwise."""
    from mi_emotions.framework.folders import folder_of
    from mi_emotions.sae.publishing import publish as upload

    trained = folder_of(study.out, study.model) / "sae"
    folder = sae or (trained if trained.exists() else Path("saes") / short_name(study.model))
    for site in upload(folder, repo, public):
        print(f"Uploaded {folder / site}. Load it with SAE.from_pretrained({repo!r}, {site!r}).")


@command()
def clean(
    model: Annotated[str | None, typer.Option(help="Only this model's cache, and its downloaded weights too.")] = None,
    out: Annotated[Path, typer.Option(help="The root of the results.")] = Path("results"),
    cache: Annotated[bool, typer.Option("--cache", help="Remove cached activations and checkpoints.")] = False,
    weights: Annotated[bool, typer.Option("--weights", help="Remove the downloaded weights of --model.")] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask.")] = False,
) -> None:
    """Show what caches and weights take up. Never removes results, stories or SAEs."""
    from huggingface_hub import constants, scan_cache_dir
    from rich.filesize import decimal

    from mi_emotions.framework.folders import folder_of
    from mi_emotions.store import cache_in_use

    if weights and not model:
        raise InputError("Name the model whose weights to remove, with --model.")
    markers = folder_of(out, model).glob("cache/CACHEDIR.TAG") if model else out.glob("*/cache/CACHEDIR.TAG")
    caches = [marker.parent for marker in sorted(markers)]
    for folder in caches:
        size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
        print(f"{decimal(size):>10}  cache    {folder}")
    hub = scan_cache_dir(constants.HF_HUB_CACHE) if model and Path(constants.HF_HUB_CACHE).is_dir() else None
    repos = [
        repo
        for repo in (hub.repos if hub else ())
        if (repo.repo_type, repo.repo_id) == ("model", full_name(model or ""))
    ]
    for repo in repos:
        print(f"{decimal(repo.size_on_disk):>10}  weights  {repo.repo_id}")
    doomed = [str(folder) for folder in caches if cache] + [f"the weights of {model}"] * bool(weights and repos)
    if not doomed:
        print("Nothing to remove." if cache or weights else "Nothing was removed: name --cache, or --weights.")
    elif yes or typer.confirm(f"Remove {', '.join(doomed)}?"):
        if busy := [folder for folder in caches if cache_in_use(folder)]:
            raise InputError(
                f"A run is using {busy[0].parent}, so nothing was removed. Try again when it has finished."
            )
        for folder in caches if cache else ():
            shutil.rmtree(folder)
        if hub and weights and repos:  # another repository may have the same commit
            replace(hub, repos=frozenset(repos)).delete_revisions(
                *(one.commit_hash for one in repos[0].revisions)
            ).execute()
        print("Removed.")
