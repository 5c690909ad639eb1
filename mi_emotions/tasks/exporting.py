"""Write directions in the formats that other tools read."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from mi_emotions.errors import InputError, expect
from mi_emotions.files import write_atomically
from mi_emotions.models.directions import Direction, DirectionLike, as_directions, save_directions, steps_by_layer
from mi_emotions.models.network import Network

ENDINGS = (".gguf", ".safetensors")
ARCHITECTURE = "controlvector"
"""The architecture that a GGUF file names if it is a control vector."""
HEADER_BYTES = 256
"""How much of an existing file is searched for that name."""


def export(model: Network, directions: DirectionLike | Sequence[DirectionLike], path: str | Path) -> None:
    """Write what strength 1 of the directions adds, as a llama.cpp control vector or as safetensors.

    Args:
        model: From `load`.
        directions: One or several directions or concepts. Multiply a direction by a number to give it a strength.
        path: Its ending, `.gguf` or `.safetensors`, names the format.

    Example:
        >>> me.export(model, -2 * plane.axes.valence, "gloomy.gguf")
    """
    expect(model, Network, "model", "a Model from `load`")
    checked = as_directions(directions, "directions")
    path = Path(path).expanduser()
    if path.suffix not in ENDINGS or not checked:
        raise InputError("Give at least one direction, and a file that ends in .gguf or .safetensors.")
    for direction in checked:
        model.require_own(direction.model, f"The direction {direction.name!r}")
    if path.suffix == ".gguf":
        _write_control_vector(model, checked, path)
    else:
        save_directions(checked, path)


def _write_control_vector(model: Network, directions: Sequence[Direction], path: Path) -> None:
    """Write the directions as a GGUF control vector, over no file but another control vector.

    llama.cpp adds `direction.N` to the output of block N, from 1 on, which is our layer N + 1.
    """
    import gguf

    steps = steps_by_layer(directions)
    if min(steps) < 2:
        raise InputError(f"llama.cpp cannot steer layer {min(steps)}: its control vectors begin at our layer 2.")
    if path.exists():
        with path.open("rb") as file:
            if ARCHITECTURE.encode() not in file.read(HEADER_BYTES):
                raise InputError(f"{path.name} is no control vector, and may be a model: name another file.")

    with tempfile.TemporaryDirectory() as scratch:
        scratch_file = Path(scratch, path.name)
        writer = gguf.GGUFWriter(scratch_file, ARCHITECTURE)
        model_type = "llama" if model.network is None else model.network.config.model_type
        writer.add_string(f"{ARCHITECTURE}.model_hint", model_type)
        writer.add_uint32(f"{ARCHITECTURE}.layer_count", len(steps))
        for layer, step in steps.items():
            writer.add_tensor(f"direction.{layer - 1}", step.numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        write_atomically(path, scratch_file.read_bytes())
