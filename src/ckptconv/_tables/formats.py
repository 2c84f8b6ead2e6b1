"""What each format is like. Code asks a Format these things, and never compares its name."""

from __future__ import annotations

from typing import NamedTuple


class Format(NamedTuple):
    name: str  # in reports
    written_as: str = "zip"  # the name of its output's format, unless another is asked for
    from_torch_save: bool = False
    needs_trust: bool = False  # whether loading it can run code, whatever it holds
    has_code: bool = False  # TorchScript, which needs every part of the checkpoint
    is_folder: bool = False


ZIP = Format("zip", from_torch_save=True)
LEGACY = Format("legacy", from_torch_save=True)
TAR = Format("tar", from_torch_save=True, needs_trust=True)
PICKLE = Format("pickle", written_as="pickle", needs_trust=True)
TORCHSCRIPT = Format("torchscript", written_as="torchscript", needs_trust=True, has_code=True)
SAFETENSORS = Format("safetensors", written_as="safetensors")
SHARDED_PT = Format("sharded", is_folder=True)
SHARDED_SAFETENSORS = Format("sharded", written_as="safetensors", is_folder=True)

# A suffix says little about a file's format, but it tells checkpoints from other files.
SUFFIXES: tuple[str, ...]
SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".pth.tar", ".pt.tar", ".jit")
SUFFIXES += (".torchscript", ".ptl", ".pkl", ".pickle", ".p", ".model")
