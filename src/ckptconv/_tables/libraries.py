"""How each library names the files of a model."""

from __future__ import annotations

import re

CONFIG, PIPELINE, MODULES, ADAPTER = MARKERS = (  # a folder with any of these is a model
    "config.json",
    "model_index.json",
    "modules.json",
    "adapter_config.json",
)
MISTRAL_CONFIG = "params.json"
QUANTIZATION_CONFIGS = (CONFIG, "hf_quant_config.json", MISTRAL_CONFIG)
QUANTIZATION_ONLY = ("hf_quant_config.json", "recipe.yaml", "quantization_config.json")
OTHER_STEMS = r"consolidated|rank\d+"  # of Mistral and TensorRT-LLM, which have configs too
STEMS = {  # of weights in safetensors, and of the same in a .bin. The main ones come first
    "model": "pytorch_model",
    "diffusion_pytorch_model": "diffusion_pytorch_model",
    "adapter_model": "adapter_model",
    "open_clip_model": "open_clip_pytorch_model",
    "pytorch_lora_weights": "pytorch_lora_weights",
}
PLAIN_VARIANT = "default"  # what --variant calls the weights that have none
SHARD_READERS = ("model_type", "_class_name")  # in the config of a model that may be sharded
NEVER_LOADED = ("original", "metal")  # folders, though they may have a config of their own

# These are compiled when first used, as most runs need none of them.
TRAINING_STATE = (  # resuming looks for these very names
    r"(optimizer|scheduler|scaler|sampler|rng_state|random_states|training_args|custom_checkpoint)"
    r"(_\d+)?\.(pt|pth|bin|pkl)"
)
OTHER_FRAMEWORKS = (
    r"(.*/)?(onnx|openvino|coreml|[^/]+\.mlpackage|[^/]+\.mlmodelc)/.*"
    r"|.*\.(onnx|onnx[._]data(_\d+)?|tflite|mlmodel|gguf)"
    r"|(.*/)?(tf|(diffusion_)?flax|rust)_model[^/]*\.(h5|msgpack|ot)(\.index\.json)?"
    r"|(.*/)?openvino_[^/]*\.(xml|bin)"
    r"|(.*/)?model\.ckpt(\.index|\.meta|\.data-[^/]*)?"
)
MODULE_FOLDER = r"(.*/)?([^/]+_)?\d+_[A-Z]\w*"  # of sentence-transformers, whose routers nest them
VOCABULARY = r"(?i).*(token|spiece|spm|sentencepiece|bpe|vocab)[^/]*\.model"

ARCHIVE_SUFFIXES = {".tar.gz": ".tgz", ".tgz": ".tgz", ".zip": ".zip", ".tar": ".tar"}
ARCHIVE_SUFFIXES |= {".nemo": ".nemo", ".mar": ".mar"}
KEEPS_DTYPE = ("pytorch_variables.pth",)  # Stable-Baselines3 does not cast these as it loads
ALWAYS_WHOLE = (".nemo",)
MEMBER_SUFFIXES = (".th", ".t7")  # of checkpoints in an archive, besides the usual ones
VAGUE_SUFFIXES = (".bin", ".model", ".p", ".pkl", ".pickle", ".t7", ".th")  # often something else


def is_vocabulary(name: str) -> bool:
    return name.lower().endswith(".model") and re.fullmatch(VOCABULARY, name) is not None


def archive_suffix(name: str) -> str:
    """As the name spells it. A .pth.tar is by custom a checkpoint, and not an archive."""
    if name.lower().endswith((".pth.tar", ".pt.tar", ".ckpt.tar")):
        return ""
    return next((name[-len(s) :] for s in ARCHIVE_SUFFIXES if name.lower().endswith(s)), "")


def archive_kind(name: str) -> str | None:
    return ARCHIVE_SUFFIXES.get(archive_suffix(name).lower())
