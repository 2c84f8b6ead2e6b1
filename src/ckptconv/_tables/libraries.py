"""How each library names the files of a model."""

from __future__ import annotations

import re

CONFIG, PIPELINE, MODULES, ADAPTER = MARKERS = (  # a folder with any of these is a model
    "config.json",
    "model_index.json",
    "modules.json",
    "adapter_config.json",
)
PART_CONFIGS = {"scheduler": "scheduler_config.json", "1_Pooling": CONFIG}  # by folder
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
# Only the cluster that wrote these files reads them.
DISTRIBUTED_STATE = r"(.*/)?(global_step\d+/.*|\.metadata|[^/]*\.distcp)"
_EXPORT = (  # the stem of a whole model's export, as opposed to a network with a name of its own
    r"((pytorch_|encoder_|decoder_|decoder_with_past_|ggml-)?model|\d+)"
    r"([-_.](merged|quant\w*|opt\w*|O\d|b?fp?\d+|u?int\d|qu?int\d\w*|[qQ]\d\w*|\d+bits?|bnb4))*"
)
RUNTIME_FOLDERS = ("onnx", "openvino", "coreml")
OTHER_RUNTIMES = (  # from a folder that has PyTorch's weights, or from one of those in it
    rf"{_EXPORT}\.(onnx|onnx[._]data(_\d+)?|tflite|mlmodel|gguf|(mlpackage|mlmodelc)/.*)"
    r"|(?![^/]*(proj|coder))[^/]*[-_.]([iI]?[qQ]\d\w*|[bB]?[fF](16|32))\.gguf"
    r"|(tf|(diffusion_)?flax|rust)_model[^/]*\.(h5|msgpack|ot)(\.index\.json)?"
    r"|openvino_model[^/]*\.(xml|bin)"
    r"|model\.ckpt\.(index|meta|data-[^/]*)"
)
_PRECISION = r"b?fp?\d+\w*|u?int\d|nf4|q\d\w*|\d+bits?|(non_)?ema"
OTHER_COPIES = (  # of the main weights, for certain
    rf"(.*/)?({OTHER_STEMS})[.-][^/]*"
    rf"|({'|'.join(NEVER_LOADED)})/(.*/)?(pytorch_)?model\b[^/]*"
    rf"|(.*/)?\w*model\.({_PRECISION})(-\d+-of-\d+)?\.(safetensors|bin)"
)
SECOND_NETWORK = r"(?i)head|projector|classifier|embed|lora|adapter|control"  # in a file's name
NOT_THE_MODEL = r"(.*/)?(\.git|\.hg|\.svn|\.bzr|\.jj|\.dvc|\.cache/huggingface)"
NEEDED = (  # what libraries and models' own code look for
    r"(?i)(.*/)?("
    r"[^/]*(token|vocab|merges|dict|label|bpe)[^/]*\.txt"
    r"|[^/]*config[^/]*\.(json|ya?ml)"
    r"|(?![^/]*(secret|credential|result|log|metric|state|data|train|eval|test))[^/]*\.(json|ya?ml)"
    r"|[^/]*\.(py|jinja|spm|model|tiktoken|onnx|npy|npz))"
)
NOT_NEEDED_FOLDERS = r"(?i)data|log|run|wandb|cache|output|result|checkpoint|image|sample|backup"
NOW_IN_TRANSFORMERS = {  # model types whose configs still name code that they once came with
    *("cohere", "dbrx", "deepseek_v2", "deepseek_v3", "falcon", "gpt_bigcode", "jamba", "mpt"),
    *("olmo", "phi", "phi3", "phimoe", "stablelm", "starcoder2"),
}
SHARD = r"(?P<stem>.+)-(?P<number>\d+)-of-(?P<count>\d{1,6})(?P<suffix>\.\w+)"
MODULE_FOLDER = r"(.*/)?([^/]+_)?\d+_[A-Z]\w*"  # of sentence-transformers, whose routers nest them
VOCABULARY = r"(?i).*(token|spiece|spm|sentencepiece|bpe|vocab)[^/]*\.model"

ARCHIVE_SUFFIXES = {  # each suffix, and the kind of archive that it means
    ".tar.gz": ".tgz",
    **{suffix: suffix for suffix in (".tgz", ".zip", ".tar", ".nemo", ".mar")},
}
KEEPS_DTYPE = ("pytorch_variables.pth",)  # Stable-Baselines3 does not cast these as it loads
MODEL_ARCHIVES = (".nemo", ".mar", "model.tar.gz")  # by how their names end
MEMBER_SUFFIXES = (".th", ".t7")  # of checkpoints in an archive, besides the usual ones
VAGUE_SUFFIXES = (".bin", ".model", ".p", ".pkl", ".pickle", ".t7", ".th")  # often something else


def is_vocabulary(name: str) -> bool:
    return name.lower().endswith(".model") and re.fullmatch(VOCABULARY, name) is not None


def archive_suffix(name: str) -> str:
    """An archive's suffix as its name spells it, or "". A .pth.tar is by custom a checkpoint."""
    if name.lower().endswith((".pth.tar", ".pt.tar", ".ckpt.tar")):
        return ""
    return next((name[-len(s) :] for s in ARCHIVE_SUFFIXES if name.lower().endswith(s)), "")


def archive_kind(name: str) -> str | None:
    return ARCHIVE_SUFFIXES.get(archive_suffix(name).lower())
