"""audited.py COMMANDS: runs each command in the JSON list, and prints what Python audited."""

import contextlib
import io
import json
import os
import sys

from ckptconv._cli.app import app

WATCHED = ("os.", "subprocess.", "socket.", "urllib.", "shutil.", "pickle.", "webbrowser.")
events = []


def hook(event, arguments):
    if event in ("import", "open", "compile") or event.startswith(WATCHED):
        shown = arguments[: 1 if event in ("import", "open", "compile") else 2]
        events.append([event, *(a if isinstance(a, str) else repr(a) for a in shown)])


def run(arguments):
    events.clear()
    printed = io.StringIO()
    try:
        with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
            app(arguments)
    except SystemExit as stop:
        return {"code": stop.code, "printed": printed.getvalue(), "events": events[:]}


sys.dont_write_bytecode = True
sys.path.insert(0, os.getcwd())  # as `python -m` does, so a module beside the file is importable
commands = json.loads(sys.argv[1])
if any("--verify" in command for command in commands):
    import torch  # noqa: F401  # what it does on being imported is not of interest
sys.addaudithook(hook)
print(json.dumps([run(command) for command in commands]))
