"""Times a small language model's `generate`: `generate.py DEVICE [--idle-mode]`.

For each number of threads that it reads, it prints the wall and CPU seconds of 50 tokens.
"""

import sys
import time
from contextlib import nullcontext

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"


class IdleMode(torch.overrides.TorchFunctionMode):
    """The least that seeing each call can cost."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


device = sys.argv[1]
model = AutoModelForCausalLM.from_pretrained(MODEL).to(device)
prompt = AutoTokenizer.from_pretrained(MODEL)("The harbour freezes", return_tensors="pt").to(device)
with IdleMode() if "--idle-mode" in sys.argv else nullcontext():
    for line in sys.stdin:
        torch.set_num_threads(int(line))
        wall, cpu = time.perf_counter(), time.process_time()
        model.generate(**prompt, min_new_tokens=50, max_new_tokens=50, do_sample=False)
        print(time.perf_counter() - wall, time.process_time() - cpu, flush=True)
