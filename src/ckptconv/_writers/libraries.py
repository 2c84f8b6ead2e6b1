"""The call by which a model's own library loads it."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from .._report import Snippet
from .._tables.libraries import ADAPTER, CONFIG, MODULES, PIPELINE
from .writer import call, quoted

_OWN_CODE = "This model has Python files of its own, which loading runs: read them first."
_PEFT_TASKS = {
    "CAUSAL_LM": "CausalLM",
    "SEQ_2_SEQ_LM": "Seq2SeqLM",
    "SEQ_CLS": "SequenceClassification",
    "TOKEN_CLS": "TokenClassification",
    "QUESTION_ANS": "QuestionAnswering",
    "FEATURE_EXTRACTION": "FeatureExtraction",
}
_SENTENCE_CLASSES = ("CrossEncoder", "SparseEncoder")
_AGENTS = (  # each class, the package of its policy, and a setting that only it has
    ("PPO", "common", "clip_range"),
    ("A2C", "common", "vf_coef"),
    ("DQN", "dqn", "gamma"),
    ("SAC", "sac", "gamma"),
    ("TD3", "td3", "gamma"),
)


class Whole(NamedTuple):
    path: str  # in quotes
    device: str | None
    read: Callable[[str], dict[str, Any]]  # one of its JSON files, or {}
    names: Collection[str]  # of its files
    variant: str | None
    has_safetensors: bool
    dtype: str | None  # that of --dtype


def _class_name(value: Any) -> str | None:
    """A config is a stranger's text, and this goes into a line that the user will run."""
    name = value[0] if isinstance(value, list) and value else value
    return name if isinstance(name, str) and re.fullmatch(r"[A-Z][A-Za-z0-9_]*", name) else None


def _moved(whole: Whole, library: str, function: str, *arguments: str, **keywords: Any) -> Snippet:
    line = call(f"{library}.{function}", *(arguments or [whole.path]), **keywords)
    if whole.device:
        line += f".to({quoted(whole.device)})"
    remark = _OWN_CODE if keywords.get("trust_remote_code") else ""
    return Snippet((f"import {library}", line), remark)


def _diffusers(whole: Whole, name: str = "DiffusionPipeline") -> Snippet:
    """diffusers loads its own parts as float32, and Transformers' as their configs say."""
    dtype = f"torch_dtype=torch.{whole.dtype or 'float32'}"
    as_bin = None if whole.has_safetensors else False
    keywords = {"variant": whole.variant, "use_safetensors": as_bin}
    snippet = _moved(whole, "diffusers", f"{name}.from_pretrained", whole.path, dtype, **keywords)
    return Snippet(("import diffusers, torch", snippet.lines[-1]))


def _sentence_transformers(whole: Whole) -> Snippet:
    kind = whole.read("config_sentence_transformers.json").get("model_type")
    name = kind if kind in _SENTENCE_CLASSES else "SentenceTransformer"
    own_code = "auto_map" in whole.read(CONFIG) or None
    variant = [f'model_kwargs={{"variant": {quoted(whole.variant)}}}'] if whole.variant else []
    line = call(
        f"sentence_transformers.{name}",
        whole.path,
        *variant,
        device=whole.device or "cpu",
        trust_remote_code=own_code,
    )
    return Snippet(("import sentence_transformers", line), _OWN_CODE if own_code else "")


def _peft(whole: Whole) -> Snippet | None:
    config = whole.read(ADAPTER)
    task = _PEFT_TASKS.get(str(config.get("task_type")))
    if not config.get("base_model_name_or_path") or not (task or config.get("auto_mapping")):
        return None
    return _moved(whole, "peft", f"AutoPeftModel{f'For{task}' if task else ''}.from_pretrained")


def _by_config(whole: Whole) -> Snippet | None:
    config = whole.read(CONFIG)
    if "architecture" in config and "pretrained_cfg" in config:
        place = '"local-dir:' + whole.path.removeprefix('"')
        return _moved(whole, "timm", "create_model", place, pretrained=True)
    if (name := _class_name(config.get("_class_name"))) is not None:
        return _diffusers(whole, name)
    name, own_code = _transformers_class(config, whole.names)
    if name is None:
        return None
    return _moved(
        whole,
        "transformers",
        f"{name}.from_pretrained",
        variant=whole.variant,
        trust_remote_code=own_code or None,
    )


def _transformers_class(config: dict[str, Any], names: Collection[str]) -> tuple[str | None, bool]:
    """The class that keeps the model's head, and whether it needs the model's own code."""
    own, mapped = _class_name(config.get("architectures")), config.get("auto_map")
    if isinstance(mapped, dict):
        for auto, target in mapped.items():
            module, _, name = str(target).rpartition(".")
            has_code = "--" in module or f"{module}.py" in names
            if has_code and name == own and auto.startswith("AutoModel"):
                return _class_name(auto), True
    return own or ("AutoModel" if "model_type" in config else None), False


def _stable_baselines3(whole: Whole) -> Snippet | None:
    data = whole.read("data")
    policy = data.get("policy_class")
    module = policy.get("__module__") if isinstance(policy, dict) else None
    if "cg_damping" in data:  # a setting of TRPO, which is in another package
        return None
    for name, package, setting in _AGENTS:
        if module == f"stable_baselines3.{package}.policies" and setting in data:
            line = call(f"stable_baselines3.{name}.load", whole.path, device=whole.device or "cpu")
            remark = "Its settings are pickles too, which can run code."
            return Snippet(("import stable_baselines3", line), remark)
    return None


LIBRARIES: dict[str, Callable[[Whole], Snippet | None]] = {  # by a file that the model has
    PIPELINE: _diffusers,
    MODULES: _sentence_transformers,
    CONFIG: _by_config,
    ADAPTER: _peft,
}
ARCHIVE_LIBRARIES = {"_stable_baselines3_version": _stable_baselines3}
