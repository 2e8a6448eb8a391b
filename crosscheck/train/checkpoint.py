"""The checkpoint: one safetensors file, with the run's settings and log in its metadata."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from crosscheck.common.outputs import write_bytes
from crosscheck.train.recipe import Recipe, flag

FORMAT, VERSION = "dualcheck checkpoint", 1
CHECKPOINT = "checkpoint.safetensors"


@dataclass(frozen=True)
class Checkpoint:
    settings: dict[str, Any]  # all that shapes the weights
    log: list[dict[str, Any]]  # one entry for each finished epoch
    tensors: dict[str, Tensor]

    @property
    def weights(self) -> dict[str, Tensor]:
        """The model's `state_dict`."""
        return under("model.", self.tensors)


def under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {k.removeprefix(prefix): t for k, t in tensors.items() if k.startswith(prefix)}


def save_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    # Copies, since safetensors refuses tied weights.
    tensors = {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in checkpoint.tensors.items()
    }
    run = json.dumps({"settings": checkpoint.settings, "log": checkpoint.log})
    metadata = {"format": FORMAT, "version": str(VERSION), "run": run, "layout": _layout(tensors)}
    metadata["sha256"] = _digest(run, tensors)
    write_bytes(path, safetensors.torch.save(tensors, metadata))


def load_checkpoint(
    path: Path, settings: dict[str, Any], remedy: str = "give another --out"
) -> Checkpoint | None:
    """None if there is no file. Raises ValueError unless the file is whole and is this run's."""
    if not path.exists():
        return None
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise ValueError(f"{path} cannot be read ({error}); {remedy}") from None
    if metadata.get("format") != FORMAT:
        raise ValueError(f"{path} is not a dualcheck checkpoint; {remedy}")
    if metadata.get("version") != str(VERSION):
        raise ValueError(
            f"{path} has version {metadata.get('version')} of the checkpoint format, and this "
            f"dualcheck reads version {VERSION}; upgrade dualcheck, or {remedy}"
        )
    layout, digest = _layout(tensors), _digest(metadata.get("run", ""), tensors)
    if metadata.get("sha256") != digest or metadata.get("layout", layout) != layout:
        raise ValueError(f"{path} is damaged; copy it again, or {remedy}")
    checkpoint = Checkpoint(**json.loads(metadata["run"]), tensors=tensors)
    differences = []
    for key, value in json.loads(json.dumps(settings)).items():
        # A setting that is newer than the file had its default.
        saved = checkpoint.settings.get(key, getattr(Recipe, key, None))
        if saved != value:
            name = "the architecture" if key == "architecture" else flag(key)
            is_digest = key in ("data", "layers")
            differences.append(f"other {key}" if is_digest else f"{name} {saved} (now {value})")
    if differences:
        raise ValueError(
            f"{path} was written with {' and '.join(differences)}; "
            f"resume with the same settings, or {remedy}"
        )
    return checkpoint


def _layout(tensors: dict[str, Tensor]) -> str:
    """The dtypes and shapes, which the digest leaves out. The earliest checkpoints lack them."""
    return json.dumps([(str(tensors[name].dtype), tensors[name].shape) for name in sorted(tensors)])


def _digest(run: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(run.encode())
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(tensors[name].reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
