"""Prints the wall and CPU seconds of a small language model's `generate`: `generate.py DEVICE`."""

import sys
import time

from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"
device = sys.argv[1]
model = AutoModelForCausalLM.from_pretrained(MODEL).to(device)
prompt = AutoTokenizer.from_pretrained(MODEL)("The harbour freezes", return_tensors="pt").to(device)


def generate() -> tuple[float, float]:
    wall, cpu = time.perf_counter(), time.process_time()
    model.generate(**prompt, min_new_tokens=50, max_new_tokens=50, do_sample=False)
    return time.perf_counter() - wall, time.process_time() - cpu


generate()
print(*min(generate() for _ in range(3)))
