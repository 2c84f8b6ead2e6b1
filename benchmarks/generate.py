"""Times a small language model's `generate`: `generate.py DEVICE [--mps-repairs]`.

For each line that it reads, it prints the wall and CPU seconds of 50 tokens.
"""

import sys
import time
from contextlib import nullcontext

from transformers import AutoModelForCausalLM, AutoTokenizer

from ckptconv._programs.card.install import repairing
from ckptconv._programs.findings.ledger import Ledger

MODEL = "distilbert/distilgpt2"

device = sys.argv[1]
model = AutoModelForCausalLM.from_pretrained(MODEL).to(device)
for weight in model.parameters():  # a move copies them, so the plain run must not keep the file's
    weight.data = weight.data.clone()
prompt = AutoTokenizer.from_pretrained(MODEL)("The harbour freezes", return_tensors="pt").to(device)
with repairing("mps", Ledger()) if "--mps-repairs" in sys.argv else nullcontext():
    for _ in sys.stdin:
        wall, cpu = time.perf_counter(), time.process_time()
        model.generate(**prompt, min_new_tokens=50, max_new_tokens=50, do_sample=False)
        print(time.perf_counter() - wall, time.process_time() - cpu, flush=True)
