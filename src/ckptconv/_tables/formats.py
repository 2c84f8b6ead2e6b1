"""What each format is like. Code asks a Format these things, and never compares its name."""

from __future__ import annotations

from typing import NamedTuple

from .releases import ALWAYS, LEGACY_BY_DEFAULT, NEVER, Releases


class Format(NamedTuple):
    name: str  # in reports
    flag: str | None = None  # the value of --format that it implies
    from_torch_save: bool = False
    weights_only: Releases = ALWAYS  # those that can load it without running its code
    has_code: bool = False  # TorchScript, which needs every part of the checkpoint
    is_folder: bool = False
    is_archive: bool = False  # of a whole model
    in_archive: bool = False  # from a quick look: it is an archive's only checkpoint


ZIP = Format("zip", from_torch_save=True)
LEGACY = Format("legacy", from_torch_save=True, weights_only=LEGACY_BY_DEFAULT)
TAR = Format("tar", from_torch_save=True, weights_only=NEVER)
PICKLE = Format("pickle", weights_only=NEVER)
TORCHSCRIPT = Format("torchscript", weights_only=NEVER, has_code=True)
SAFETENSORS = Format("safetensors", flag="safetensors")
SHARDED_PT = Format("sharded", is_folder=True)
SHARDED_SAFETENSORS = Format("sharded", flag="safetensors", is_folder=True)
MODEL_FOLDER = Format("model", is_folder=True)
MODEL_ARCHIVE = Format("model", is_archive=True)
DISTRIBUTED = Format("distributed", weights_only=NEVER)

# A suffix says little about a file's format, but it tells checkpoints from other files.
SUFFIXES = (
    *(".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".pth.tar", ".pt.tar"),
    *(".jit", ".torchscript", ".ptl"),
    *(".pkl", ".pickle", ".p", ".model"),
)


FOREIGN_SUFFIXES = {
    **dict.fromkeys((".gguf", ".ggml"), "GGUF or GGML"),
    **dict.fromkeys((".onnx", ".ort"), "ONNX"),
    **dict.fromkeys((".npz", ".npy"), "numpy"),
    **dict.fromkeys((".h5", ".hdf5", ".keras"), "Keras or HDF5"),
    **dict.fromkeys((".mlmodel", ".mlpackage", ".mlmodelc"), "Core ML"),
    **dict.fromkeys((".pb", ".tflite"), "TensorFlow"),
    **dict.fromkeys((".engine", ".trt", ".plan"), "TensorRT"),
    **dict.fromkeys((".pt2", ".pte"), "an exported program"),
    **dict.fromkeys((".gz", ".tgz", ".bz2", ".xz", ".7z"), "a compressed file"),
    **{".mlx": "MLX", ".msgpack": "Flax", ".joblib": "joblib", ".mat": "MATLAB", ".json": "JSON"},
}
