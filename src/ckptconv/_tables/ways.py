"""The flags that may get past a blocker. Each is tried on the source before it is advised."""

from __future__ import annotations

from typing import Any, NamedTuple


class Way(NamedTuple):
    purpose: str
    options: dict[str, Any]  # what it sets
    names_in: str = ""  # the option that is given the blockers' paths
    names_files: bool = False  # whether it is given those of their files instead


WAYS = {
    "dequantize": Way("To make its weights plain", {"dequantize": True}),
    "plain-weights": Way(
        "For its weights alone, made plain", {"dequantize": True, "state_dict": True}
    ),
    "weights": Way("For its weights alone", {"state_dict": True}),
    "unwrap": Way("To take the model out of its wrapper", {"strip_prefix": True}),
    "cpu": Way("To keep it as it is, and run it on the CPU", {"target": "cpu"}),
    "pt": Way("For a file that torch reads", {"format": "pt"}),
    "whole": Way("For the whole checkpoint", {"state_dict": False, "format": None}),
    "bfloat16": Way("For 16 bits with a wider range", {"dtype": "bfloat16"}),
    "own-dtype": Way("To keep its own precision", {"dtype": None, "keep": ()}),
    "keep": Way("To spare it", {}, names_in="keep"),
    "drop": Way("If the model does not need it", {}, names_in="drop"),
    "drop-file": Way("If the model does not need that file", {}, "drop", names_files=True),
    "clamp": Way("To accept the loss", {"on_overflow": "clamp"}),
    "round": Way("To accept the loss", {"dtype": "float32"}),
    "best-effort": Way("To write it all the same", {"best_effort": True}),
}
