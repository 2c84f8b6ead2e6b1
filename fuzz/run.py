"""Fuzz the parsers with atheris. Only CheckpointError may escape, and no input may hang.

    make fuzz                                        ten minutes for each target
    make fuzz FUZZ_FLAGS='pickle --seconds 60'
    make fuzz FUZZ_FLAGS='pickle --replay FILE'      show one fault again

A run goes on after a fault. It keeps the smallest input for each place that raised, with the
traceback, in build/fuzz/faults, and ends with status 1.
"""

import argparse
import contextlib
import pkgutil
import random
import re
import signal
import subprocess
import sys
import tempfile
import traceback
import warnings
from importlib import import_module
from pathlib import Path

import mutate

HERE = Path(__file__).resolve().parent
WORK = HERE.parent / "build" / "fuzz"
TARGETS = {  # what each one's inputs are made of
    "pickle": "opcodes",
    "container": "bytes",
    "script": "text",
    "distributed": "opcodes",
    "quantized": "text",
    "nested": "bytes",
    "archive": "bytes",
}
NEED_TORCH = ("_runtime", "_programs", "_operations.load")
SKIPPED = ("__", "_cli", *NEED_TORCH)
CPU_SECONDS = 20  # for one input; instrumented code is several times slower


class Hang(BaseException):
    pass


def _interrupt(*_):
    raise Hang


def _keep_fault(target, data, error):
    frames = traceback.extract_tb(error.__traceback__)
    place = [frames[0], *(f for f in frames if "ckptconv" in Path(f.filename).parts)][-1]
    name = f"{target}-{type(error).__name__}-{Path(place.filename).stem}-{place.lineno}"
    path = WORK / "faults" / name
    if not path.exists() or len(data) < path.stat().st_size:
        path.write_bytes(data)
        text = "".join(traceback.format_exception(error))
        path.with_suffix(".txt").write_text(text, "utf-8", "backslashreplace")


def _fuzz(target, seconds, scratch):
    """Runs in a process of its own, which libFuzzer ends."""
    import atheris

    with atheris.instrument_imports(include=["ckptconv"], enable_loader_override=False):
        import ckptconv

        for module in pkgutil.walk_packages(ckptconv.__path__, "ckptconv."):
            if not module.name.removeprefix("ckptconv.").startswith(SKIPPED):
                import_module(module.name)
    import targets

    corpus, made_of = WORK / "corpus" / target, TARGETS[target]
    seeds = [path.read_bytes()[1:] for path in sorted(corpus.glob("seed-*-0"))]

    def mutator(data, max_size, seed):
        chance = random.Random(seed)
        command, body = data[:1], data[1:]
        if not command or chance.random() < 0.3:
            command = chance.randbytes(1)
        if chance.random() < 0.2:
            body = chance.choice(seeds)
        if made_of != "bytes" and chance.random() < 0.75:
            with contextlib.suppress(ValueError):  # not a well-formed pickle
                if made_of == "opcodes":
                    return (command + mutate.mutate_pickle(body, chance, seeds))[:max_size]
                return (command + mutate.mutate_text(body, chance))[:max_size]
        if made_of == "bytes" and body and chance.random() < 0.7:  # keep every offset valid
            at = chance.randrange(len(body))
            part = body[at : at + 16]
            part = atheris.Mutate(part, len(part))
            body = mutate.repair_tar(body[:at] + part + body[at + len(part) :])
            return (command + body)[:max_size]
        return command + atheris.Mutate(body, max_size - 1)

    def test_one(data):
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        try:
            targets.run(target, data, scratch)
        except (Exception, Hang) as error:
            _keep_fault(target, data, error)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)

    warnings.simplefilter("ignore")
    signal.signal(signal.SIGPROF, _interrupt)
    flags = [f"-max_total_time={seconds}", "-max_len=16384", "-print_final_stats=1"]
    flags.append(f"-artifact_prefix={WORK / 'faults' / target}-")
    atheris.Setup([sys.argv[0], str(corpus), *flags], test_one, custom_mutator=mutator)
    atheris.Fuzz()


def _run(target, seconds):
    """Whether the target came through without a fault."""
    for old in (WORK / "faults").glob(f"{target}-*"):  # try each of them again
        old.unlink() if old.suffix == ".txt" else old.replace(WORK / "corpus" / target / old.name)
    log = WORK / f"{target}.log"
    print(f"{target}: fuzzing for {seconds} seconds; the log is {log}", flush=True)
    with log.open("wb") as file, tempfile.TemporaryDirectory(dir=WORK) as scratch:
        command = [sys.executable, __file__, target, f"--seconds={seconds}", f"--worker={scratch}"]
        status = subprocess.run(command, stdout=file, stderr=file, check=False).returncode
    count = re.search(rb"number_of_executed_units: (\d+)", log.read_bytes())
    faults = sorted(path for path in (WORK / "faults").glob(f"{target}-*") if not path.suffix)
    print(f"{target}: {int(count[1]) if count else 0:,} executions, {len(faults)} faults")
    for path in faults:
        print(f"  {path}")
    if status:
        print(f"  The fuzzer stopped with status {status}. See the log.")
    return not (status or faults)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("target", nargs="?", choices=TARGETS, help="default: each in turn")
    parser.add_argument("--seconds", type=int, default=600, help="for each target (default 600)")
    parser.add_argument("--replay", type=Path, metavar="FILE", help="run one input of the target")
    parser.add_argument("--worker", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.seconds < 1:
        parser.error("--seconds must be 1 or more")
    if arguments.replay and not arguments.target:
        parser.error("--replay needs a target")
    if arguments.worker:
        return _fuzz(arguments.target, arguments.seconds, arguments.worker)

    (WORK / "faults").mkdir(parents=True, exist_ok=True)
    if arguments.replay:
        import targets

        with tempfile.TemporaryDirectory(dir=WORK) as scratch:
            return targets.run(arguments.target, arguments.replay.read_bytes(), Path(scratch))
    chosen = [arguments.target] if arguments.target else TARGETS
    # Only the seeds need torch. The fuzzer is quicker and smaller without it.
    corpora = [WORK / "corpus" / target for target in chosen]
    subprocess.run([sys.executable, HERE / "seeds.py", *corpora], check=True)
    passed = [_run(target, arguments.seconds) for target in chosen]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
