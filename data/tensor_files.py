"""Safetensors files with a versioned JSON header under one key of their metadata."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from .errors import InputError
from .files import write_atomically


def write_tensors(path: Path, tensors: dict[str, Tensor], key: str, header: dict[str, Any]) -> None:
    # A copy of each: some backbones share a tensor between names, which safetensors refuses.
    copies = {name: x.detach().to("cpu", copy=True).contiguous() for name, x in tensors.items()}
    write_atomically(path, safetensors.torch.save(copies, {key: json.dumps(header)}))


def read_tensors(path: Path, key: str, newest: int, remedy: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The header and the tensors of a file whose format version is `newest` or older."""
    if not path.is_file():
        raise InputError(f"{path} {'is not a file' if path.exists() else 'does not exist'}: {remedy}")
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
    except SafetensorError as error:
        raise InputError(f"{path} is not a safetensors file, or is cut short: {remedy}") from error
    if key not in metadata:
        raise InputError(f"{path} holds tensors that are not rgbtdet's, or not of this kind: {remedy}")
    try:
        header = json.loads(metadata[key])
        newer = header["format_version"] > newest
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged, for its header cannot be read: {remedy}") from error
    if newer:
        raise InputError(f"{path} has format version {header['format_version']}, newer than {newest}: upgrade rgbtdet")
    return header, safetensors.torch.load_file(path)
