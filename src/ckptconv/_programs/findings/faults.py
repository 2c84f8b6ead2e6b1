"""What torch says for each fault on a Mac, and the edit to make.

The messages are those in torch's source and its macOS wheels. None was seen on an Apple GPU.
"""

from __future__ import annotations

from typing import NamedTuple


class Fault(NamedTuple):
    code: str
    error: type[Exception]
    message: str
    help: str
    repair: str = ""  # what `run` does about it


_DEVICE = 'device = "mps" if torch.backends.mps.is_available() else "cpu"'

FLOAT64 = Fault(
    "float64",
    TypeError,
    "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64.",
    "Use float32: call .float() before the move, or pass dtype=torch.float32. If you need the "
    "precision, call .cpu() before .double().",
    "float64 became float32, which is less precise.",
)
FLOAT64_ON_THE_WAY_BACK = FLOAT64._replace(
    message="This casts to float64 on the GPU, on the way to the CPU. MPS raises an error for "
    "that, or silently gives zeros.",
    help="Move first and cast after, as in x.cpu().double().",
    repair="The tensor was moved to the CPU first, and cast to float64 there.",
)
FLOAT64_GRADIENT = FLOAT64_ON_THE_WAY_BACK._replace(
    message=f"Its gradient takes the opposite way. {FLOAT64_ON_THE_WAY_BACK.message}",
    help="Cast first and move after, as in x.float().to(device).",
    repair="The tensor was cast before the move, so that its gradient is cast on the CPU.",
)
MIXED = Fault(
    "mixed-devices",
    RuntimeError,
    "Expected all tensors to be on the same device, but found at least two devices, mps:0 and cpu!",
    "Make the CPU tensor with device=x.device, or move it with .to(x.device). If a module keeps "
    "it, use register_buffer.",
    "A tensor was copied to the other's device for this call, as float32 if it was float64.",
)
UNMOVED_PARAMETER = MIXED._replace(
    help="A parameter is on the CPU. Call .to(device) on its module, or make it with device=device."
)
UNMOVED_MODULE_HELP = (
    "The whole {} module is on the CPU. Call .to(device) on it, which mends all of its lines."
)
LISTED_MODULE_HELP = (
    "This {} is in a plain list, which .to(device) does not reach. Use nn.ModuleList."
)
CPU_DESTINATION = MIXED._replace(
    help="The tensor that this writes to is on the CPU. Make it on the device, or call .cpu() on "
    "what is written to it.",
    repair="The call ran on the CPU, where the tensor that it writes to lives.",
)
INDICES = MIXED._replace(
    message="indices should be either on cpu or on the same device as the indexed tensor (cpu)",
    help="Move the indexed tensor to the device, or call .cpu() on the indices.",
    repair="The indices were copied to the CPU.",
)
LENGTHS = MIXED._replace(
    message="'lengths' argument should be a 1D CPU int64 tensor",
    help="Pass lengths.cpu().",
    repair="The lengths were copied to the CPU.",
)
GRADIENT = MIXED._replace(
    message="invalid gradient at index 0 - expected device mps:0 but got cpu",
    help="Make the gradient that is passed in on its output's device, as torch.ones_like does.",
)
OWN_GRADIENT = GRADIENT._replace(
    help="A gradient that you assign, or return from a hook or a backward, must be on its tensor's "
    "device. Move it with .to(x.device)."
)
SPLIT_POINTS = MIXED._replace(
    message="tensor_split expected tensor_indices_or_sections to be on cpu, but it's on mps:0",
    help="Call .cpu() on the indices.",
    repair=INDICES.repair,
)
RANDOM_STATE = MIXED._replace(
    error=TypeError,
    message="RNG state must be a torch.ByteTensor",
    help="Call .cpu() on the state. A map_location that names the GPU moves it with the weights.",
)
NUMPY = Fault(
    "numpy",
    TypeError,
    "can't convert mps:0 device type tensor to numpy. Use Tensor.cpu() to copy the tensor to host "
    "memory first.",
    "Call .cpu() before .numpy(), and on tensors that are given to numpy.",
    "The tensor was copied to the CPU. The array is read-only, as writing would not reach it.",
)
CUDA = Fault(
    "cuda",
    AssertionError,
    "Torch not compiled with CUDA enabled",
    f"Choose the device once, with {_DEVICE}, and use .to(device).",
    "A request for CUDA went to the device, whose random numbers are not CUDA's.",
)
CUDA_CALL = CUDA._replace(
    help="Put this under `if torch.cuda.is_available():`, or use its like in torch.mps.",
    repair="A call to torch.cuda was answered for the device.",
)
CUDA_STORAGE = CUDA._replace(
    error=RuntimeError,
    message="Attempting to deserialize object on a CUDA device but torch.cuda.is_available() is "
    "False.",
    help='Pass map_location="cpu".',
    repair="The file's CUDA tensors were loaded onto the device.",
)
FLOAT64_STORAGE = FLOAT64._replace(
    help='Pass map_location="cpu", and cast what you move.',
    repair="The file's float64 tensors were loaded as float32, which is less precise.",
)
CUDA_ASKED = CUDA._replace(
    help=f"Choose the device with {_DEVICE}.", repair="The program was told that CUDA is available."
)
AUTOCAST = CUDA._replace(
    help="Use torch.autocast(device.type).",
    repair="Under autocast, whatever meets float32 is computed in float32, and not in 16 bits. "
    "That is more precise, and no faster than float32.",
)
SCALER = CUDA._replace(
    help="Use torch.amp.GradScaler(device.type).", repair="The GradScaler works on the device."
)
DATA_PARALLEL = CUDA._replace(
    help="Move the module and its inputs with .to(device).",
    repair="DataParallel moved its module and its inputs to the device, as it does with one card.",
)
ATTENTION_KERNEL = CUDA._replace(
    help="Choose attention's kernels only for CUDA.",
    repair="Attention took the ordinary kernel, which rounds differently.",
)
FOREIGN_RANDOM_STATE = CUDA._replace(
    help="Restore CUDA's random state only on CUDA.",
    repair="A random state of CUDA fits no other device, so the random numbers are other ones.",
)
GENERATOR = Fault(
    "generator-device",
    RuntimeError,
    "Expected a '{}' device type for generator but found '{}'",
    "Make the generator with torch.Generator(device), or draw on the CPU and move the result.",
)
NO_KERNEL = Fault(
    "no-kernel",
    NotImplementedError,
    "The operator 'aten::{}' is not currently implemented for the MPS device.",
    "Set PYTORCH_ENABLE_MPS_FALLBACK=1 before torch is imported, or do this step on the CPU: "
    "f(x.cpu()).to(x.device).",
    "The operator ran on the CPU, as MPS lacks it.",
)
KERNEL_LIMIT = Fault(
    "kernel-limit",
    RuntimeError,
    "{}",
    "Do this step on the CPU: f(x.cpu()).to(x.device). PYTORCH_ENABLE_MPS_FALLBACK does not help.",
)
ATTENTION_DROPOUT = KERNEL_LIMIT._replace(
    error=NotImplementedError,
    message="scaled_dot_product_attention for MPS does not support dropout where no gradient is "
    "wanted for its inputs.",
    help="Call .eval() on a model that is frozen or is only being evaluated, or update to torch "
    "2.16.",
    repair="Attention with dropout took the plain formula, as MPS's kernel has no dropout.",
)
CAPTURABLE = CUDA._replace(help="Pass capturable=False, unless the device is CUDA.")
CUDA_ONLY = CUDA._replace(
    help="This needs CUDA, or a package that only CUDA has. Look for an option that turns it off, "
    'such as attn_implementation="sdpa" in place of flash attention.'
)
TYPE_NAME = Fault(
    "tensor-type",
    ValueError,
    "invalid type: '{}'. MPS tensors have no type that .type() takes.",
    "Use .type_as(x), or .to(x.device, x.dtype).",
    "The type's name was taken for a dtype on the device.",
)
CHECKPOINT_RANDOM = Fault(
    "checkpoint-random",
    RuntimeError,
    "This checkpointed segment draws random numbers, as dropout does. On MPS, backward draws "
    "other ones, so the gradients are wrong, with no error.",
    "Turn checkpointing off, or move the dropout out of the segment. `ckptconv run` repairs it.",
    "The device's random state was replayed in backward, which torch does not do for MPS.",
)
COLLECTIVE = Fault(
    "distributed",
    NotImplementedError,
    "MPS has no distributed operators, with any backend, even for one process.",
    "With one process, skip this call. Otherwise give it a copy on the CPU.",
    "The collective ran on copies on the CPU.",
)
DISTRIBUTED_MODEL = COLLECTIVE._replace(
    help="Use the model itself. To keep `.module` and the keys of its checkpoints, wrap it in "
    "nn.DataParallel, which on a Mac only calls it.",
    repair="With one process, DistributedDataParallel only moves the inputs and calls its module.",
)
SYNC_BATCH_NORM = COLLECTIVE._replace(
    help="With one process, keep the plain BatchNorm.",
    repair="With one process, SyncBatchNorm ran as a plain BatchNorm.",
)
SEVERAL_PROCESSES = COLLECTIVE._replace(
    message="{} processes cannot share the one card.",
    help="Start one: give torchrun --nproc-per-node 1, or set the program's own number of GPUs "
    "or its world size to 1.",
)
NCCL = CUDA._replace(
    error=RuntimeError,
    message="Distributed package doesn't have NCCL built in",
    help="On a Mac, use one process and no process group. No backend takes MPS tensors, not even "
    "gloo.",
    repair="The group of one process uses gloo in place of NCCL.",
)
UNGUARDED = Fault(
    "child-process",
    RuntimeError,
    "A Mac starts each child process by importing the script again, which would reach this line "
    "again, and fail.",
    'Put the script\'s work under `if __name__ == "__main__":`, or use num_workers=0.',
)
UNPICKLABLE = UNGUARDED._replace(
    error=AttributeError,
    message="A Mac sends a child process its work by pickling it, which fails: {}",
    help="Use a function or class at the top of a module in place of a lambda or a local one, "
    "and open files inside the child. Or use num_workers=0.",
)
SENT = UNGUARDED._replace(
    message="_share_filename_: only available on CPU. An MPS tensor cannot go to another process.",
    help="Send x.cpu(), and move it to the device in the process that uses it.",
)
SHARED = SENT._replace(
    message="This would share GPU memory with another process, which MPS cannot do.",
    help="Keep what is shared on the CPU, or use one process.",
)
FORKED = UNGUARDED._replace(
    message="A child that is forked after its parent has used MPS cannot use MPS.",
    help='Start it with multiprocessing.get_context("spawn"), or keep its work on the CPU.',
)
WORKERS = UNGUARDED._replace(
    help='Use `if __name__ == "__main__":`, and a dataset that can be pickled and needs none of '
    "the script's later globals.",
    repair="The loader's workers could not be started as a Mac starts them, so it loads in the "
    "main process. That is slower, and its random augmentations differ.",
)
NEVER_USED = Fault(
    "never-used-mps",
    RuntimeError,
    "The program never put a tensor on mps, so nothing was rehearsed, and on a Mac it would not "
    "use the GPU.",
    f"Choose the device with {_DEVICE}, and move the model and its inputs there.",
)

KNOWS_ONLY_CUDA = NEVER_USED._replace(
    message="The program asks only for CUDA, so on a Mac it would stop, or stay on the CPU. The "
    "rehearsal went on as if this line had chosen mps."
)

FALLBACK_SETTING = "PYTORCH_ENABLE_MPS_FALLBACK"
FALLBACK_WARNING = (
    "is not currently supported on the MPS backend and will fall back to run on the CPU"
)


def saying(fault: Fault, *blanks: object) -> Fault:
    return fault._replace(message=fault.message.format(*blanks))
