"""How to tell that a file holds only a piece of a model that was trained on several devices."""

from __future__ import annotations

import re
from typing import NamedTuple

WEIGHT_NAME = re.compile(r"(^|[._])(weight|bias)(_\w+)?$")
LEARNED = r"weight|bias|running_|token|embed|proj|param|gamma|beta"  # looser than WEIGHT_NAME
# Names from e3nn and its like, where a layer that is given its weights keeps an empty one.
EQUIVARIANT = ("output_mask",)

BY_TORCH = "Gather it with torch.distributed.checkpoint.state_dict, with full_state_dict=True."
BY_DEEPSPEED = "DeepSpeed puts zero_to_fp32.py beside its checkpoints for that."
BY_CONSOLIDATING = "torch.distributed.checkpoint has consolidate_safetensors_files for that."
BY_MAKER = "Only the code that split it knows how each weight was cut."

DTENSORS = ("torch.distributed.tensor.DTensor", "torch.distributed._tensor.api.DTensor")
SHARDED_TENSORS = tuple(
    f"torch.distributed.{package}.api.ShardedTensor"
    for package in ("_shard.sharded_tensor", "_sharded_tensor")
)
FLAT_PARAMETER = re.compile(r"(^|\.)_?flat_param(_\d+)?$")  # FSDP's: all of a layer in one row
SHARDING_METADATA = "DCP_SHARDING_INFO"  # in safetensors
PART_COUNTS = (  # where a file says into how many parts its model was cut
    ("mp_world_size",),
    *(("args", f"{kind}model_parallel_size") for kind in ("", "tensor_", "pipeline_")),
)
ZERO_STATE = ("optimizer_state_dict", "partition_count")
# In Meta's Llama files, the first is as wide as the second is long unless it has been cut.
LLAMA_WIDTHS = ("tok_embeddings.weight", "norm.weight")


class PartName(NamedTuple):
    """`pattern` is for the end of a file's path. Its group is the number of the part."""

    pattern: str
    is_distinct: bool = True  # whether it can mean nothing else. LoRAs have a rank too


PART_NAMES = (
    PartName(r"consolidated\.(\d\d)\.pth?"),
    PartName(r"(?<![a-z])[mt]p_rank_(\d+)[^/]*(/[^/]+)?"),
    PartName(r"layer_\d+-model_(\d+)-model_states\.pt"),
    PartName(r"model_part-(\d+)[^/]*"),
    PartName(r"model(\d+)-mp\d+\.\w+"),
    PartName(r"world_size_\d+_rank_(\d+)\.\w+"),
    PartName(r"(?<![a-z])rank[-_]?(\d+)[^/]*", is_distinct=False),
)
