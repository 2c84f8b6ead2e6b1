"""What training code wraps around a model."""

from __future__ import annotations

DATA_PARALLEL = "torch.nn.parallel.data_parallel.DataParallel"
DISTRIBUTED = (  # these need a process group even to be unpickled
    "torch.nn.parallel.distributed.DistributedDataParallel",
    "torch.nn.parallel.distributed_cpu.DistributedDataParallelCPU",
    "torch.nn.parallel.deprecated.distributed.DistributedDataParallel",
)
PARALLEL_ATTRIBUTES = {"_modules", "device_ids", "output_device", "dim"}
DISTRIBUTED_ATTRIBUTE = "broadcast_buffers"
_CHECKPOINTING = "torch.distributed.algorithms._checkpoint.checkpoint_wrapper"
_FSDP = "torch.distributed.fsdp.fully_sharded_data_parallel"

CHILD_OF = {  # each class, and its name for the model inside it
    **dict.fromkeys((DATA_PARALLEL, *DISTRIBUTED), "module"),
    "torch._dynamo.eval_frame.OptimizedModule": "_orig_mod",
    f"{_CHECKPOINTING}.CheckpointWrapper": "_checkpoint_wrapped_module",
    f"{_CHECKPOINTING}.OffloadWrapper": "_checkpoint_wrapped_module",
    f"{_FSDP}.FullyShardedDataParallel": "_fsdp_wrapped_module",
    "lightning.fabric.wrappers._FabricModule": "_forward_module",
    "lightning_fabric.wrappers._FabricModule": "_forward_module",
}
# No model calls a part of its own by these names, as one may by `module`.
PRIVATE_NAMES = frozenset({*CHILD_OF.values(), "_fpw_module", "_original_module"} - {"module"})
COUNTERS = r"n_averaged|(\w+_)?(steps?|epochs?|iter\w*|loss|updates)"  # saved beside `module.`
OWN_ATTRIBUTES = (  # how their names start
    *("_", "device", "dim", "output_device", "src_device", "broadcast_", "bucket_", "require_"),
    *("find_unused", "gradient_as", "static_graph", "is_multi_device", "mixed_precision"),
    *("parameters_to_ignore", "modules_", "named_module_", "use_side_stream", "checkpoint_"),
)
