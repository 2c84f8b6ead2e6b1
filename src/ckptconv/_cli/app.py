"""The commands and their flags."""

import sys
from functools import partial
from typing import Annotated, Any

import typer

from .._errors import CheckpointError, bad_option
from .._options import Options, as_path, byte_size, dtype_name, patterns
from .._version import __version__
from . import terminal
from .grouped_help import BLOCKED, COMMON, CONTENTS, FILES, GroupedHelp
from .report_text import check_text, conversion_text
from .runner import Printer, Task, run_tasks

app = typer.Typer(
    help="Make a PyTorch checkpoint load on a Mac. Converting needs no model code, and runs "
    "nothing from the file.\n\nStart with: ckptconv convert model.pt",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _option(*names: str, about: str, value: str | None = None, group: str = "", **more: Any) -> Any:
    return typer.Option(*names, help=about, metavar=value, rich_help_panel=group, **more)


def _path(name: str, about: str) -> Any:
    return typer.Argument(metavar=name, help=about)


Sources = Annotated[
    list[str], _path("SOURCE...", "Checkpoints, models, folders to search, or hf://owner/name.")
]
Target = Annotated[
    str, _option("--target", value="mps|cpu", about="Where the file must load.", group=COMMON)
]
Json = Annotated[bool, _option("--json", about="Print one JSON object for each source.")]
Quiet = Annotated[bool, _option("--quiet", "-q", about="Print only failures.")]
Jobs = Annotated[
    int, _option("--jobs", "-j", value="N", min=1, about="Files to work on at once.", group=FILES)
]


def _print_version(wanted: bool) -> None:
    if wanted:
        terminal.write(f"ckptconv {__version__}\n")
        raise typer.Exit


@app.callback()
def _main(
    version: Annotated[
        bool,
        _option("--version", callback=_print_version, is_eager=True, about="Print the version."),
    ] = False,
) -> None:
    pass


@app.command(cls=GroupedHelp)
def convert(
    sources: Sources,
    target: Target = "mps",
    output: Annotated[
        str | None,
        _option(
            "--output",
            "-o",
            value="PATH",
            about="Where to write. Default: NAME.mps.pt.",
            group=COMMON,
        ),
    ] = None,
    out_dir: Annotated[
        str | None,
        _option(value="DIR", about="Write under DIR, mirroring sub-folders.", group=FILES),
    ] = None,
    format: Annotated[
        str | None,
        _option(value="pt|safetensors", about="Default: the source's own kind.", group=COMMON),
    ] = None,
    state_dict: Annotated[
        bool,
        _option("--state-dict", about="Write only the weights, as a flat dict.", group=CONTENTS),
    ] = False,
    select: Annotated[
        str | None, _option(value="PATH", about="Keep only this part.", group=CONTENTS)
    ] = None,
    drop: Annotated[
        list[str] | None, _option(value="GLOB", about="Leave out (repeatable).", group=CONTENTS)
    ] = None,
    strip_prefix: Annotated[
        bool, _option("--strip-prefix", about="Remove wrappers such as module.", group=CONTENTS)
    ] = False,
    dtype: Annotated[
        str | None,
        _option(value="NAME", about="Cast weights to float32, float16 or bfloat16.", group=COMMON),
    ] = None,
    keep: Annotated[
        list[str] | None,
        _option(value="GLOB", about="Spare from --dtype (repeatable).", group=CONTENTS),
    ] = None,
    register_buffers: Annotated[
        bool,
        _option(
            "--register-buffers",
            about="Make model.to() move plain tensor attributes.",
            group=CONTENTS,
        ),
    ] = False,
    variant: Annotated[
        str | None,
        _option(value="NAME", about="Keep one variant of a model, such as fp16.", group=CONTENTS),
    ] = None,
    tied: Annotated[
        str,
        _option(value="all|once", about="Under which names a tied weight goes.", group=CONTENTS),
    ] = "all",
    rename: Annotated[
        list[str] | None,
        _option(value="OLD=NEW", about="Rename keys; * is carried (repeatable).", group=CONTENTS),
    ] = None,
    dequantize: Annotated[
        bool, _option("--dequantize", about="Make quantized weights plain.", group=BLOCKED)
    ] = False,
    on_overflow: Annotated[
        str,
        _option(
            value="error|clamp|inf", about="For a value too large for its new dtype.", group=BLOCKED
        ),
    ] = "error",
    best_effort: Annotated[
        bool,
        _option("--best-effort", about="Write the output even if blockers remain.", group=BLOCKED),
    ] = False,
    max_shard_size: Annotated[
        str | None,
        _option(value="SIZE", about="Write a folder of safetensors shards (say 2GB).", group=FILES),
    ] = None,
    verify: Annotated[
        bool, _option("--verify", about="Have torch check the output.", group=COMMON)
    ] = False,
    dry_run: Annotated[
        bool, _option("--dry-run", about="Do everything but write.", group=FILES)
    ] = False,
    force: Annotated[
        bool,
        _option("--force", about="Replace a file that is not our earlier output.", group=FILES),
    ] = False,
    update: Annotated[
        bool, _option("--update", about="Skip what is up to date.", group=FILES)
    ] = False,
    report: Annotated[
        str | None, _option(value="FILE", about="The JSON report. Default: OUTPUT.report.json.")
    ] = None,
    no_report: Annotated[bool, _option("--no-report", about="Write no JSON report.")] = False,
    jobs: Jobs = 1,
    as_json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Write a copy that is ready for the target.

    Exits 0 when it is written, 1 when something blocks it, and 2 on failure.
    """
    from .._operations import batch
    from .._operations import convert as operation
    from .._operations.destination import Asked, Destination, choose_destination
    from .._operations.protection import ProtectedSources

    printer = Printer(as_json, quiet)
    with printer.failures(None if len(sources) > 1 else sources[0]):
        given = [*map(printer.source, sources)]
        many = batch.is_batch(given)
        options = Options(
            target=target,
            format=format,
            on_overflow=on_overflow,
            best_effort=best_effort,
            select=select,
            state_dict=state_dict,
            drop=patterns(drop),
            strip_prefix=strip_prefix,
            dtype=dtype_name(dtype),
            keep=patterns(keep),
            register_buffers=register_buffers,
            max_shard_size=byte_size(max_shard_size),
            variant=variant,
            tied=tied,
            rename=patterns(rename),
            dequantize=dequantize,
        )
        top = None if out_dir is None else as_path(out_dir)
        record = not no_report if report is None else as_path(report)
        found = batch.find_sources(given, top) if many else [batch.Found(given[0])]
        if many and (output is not None or report):
            raise bad_option(
                "-o and --report take one source, and a folder is searched for many unless it is a "
                "model, with a config.json or the like. Name one file, or use --out-dir."
            )
        if report and no_report:
            raise bad_option("Give --report or --no-report, not both.")

        def choose(item: batch.Found) -> Destination:
            folder = top and top / (item.within or "")
            return choose_destination(item.source, options, Asked(output, folder, record, force))

        assigned, passed = batch.assign(found, choose)
    if passed and not quiet:
        names = terminal.some([str(source) for source in passed], 3)
        what = terminal.count(len(passed), "earlier output")
        terminal.show([terminal.Line(f"Passed over {what}: {names}", wrap=2)], sys.stderr)

    protected = ProtectedSources(source for source, _ in assigned)
    tasks = []
    for source, destination in assigned:
        job = operation.Job(source, destination, options, dry_run, verify, update)
        text = partial(conversion_text, report_path=destination.report)
        tasks.append(Task(source, partial(operation.convert, job, protected=protected), text))
    raise typer.Exit(run_tasks(tasks, jobs, printer, many, checking=False))


@app.command()
def check(
    sources: Sources,
    target: Target = "mps",
    jobs: Jobs = 1,
    as_json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Say whether a file is ready for the target as it is.

    Exits 0 when it is, 1 when it is not, and 2 on failure.
    """
    from .._operations import batch
    from .._operations import check as operation
    from .._trees.source import Source

    printer = Printer(as_json, quiet)
    with printer.failures(None if len(sources) > 1 else sources[0]):
        given = [*map(printer.source, sources)]
        many = batch.is_batch(given)
        options = Options(target)
        found = [item.source for item in batch.find_sources(given)]

    def task(source: Source) -> Task:
        return Task(source, lambda _: operation.check(source, options), check_text)

    raise typer.Exit(run_tasks([*map(task, found)], jobs, printer, many, checking=True))


@app.command()
def inspect(
    source: Annotated[str, _path("SOURCE", "A checkpoint.")],
    depth: Annotated[int, _option(value="N", about="Levels of the tree to show.")] = 2,
    everything: Annotated[bool, _option("--all", about="Do not shorten long lists.")] = False,
    as_json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Show what a file holds, and what loading it would import."""
    from .._operations import inspect as operation
    from .result_text import inspection_text

    printer = Printer(as_json, quiet)
    with printer.failures(source), printer.working():
        result = operation.inspect(printer.source(source), depth)
    printer.result(result, inspection_text(result, everything))


@app.command()
def diff(
    a: Annotated[str, _path("A", "A checkpoint.")],
    b: Annotated[str, _path("B", "Another, in any format.")],
    atol: Annotated[float, _option(value="X", about="Absolute tolerance.")] = 0.0,
    rtol: Annotated[float, _option(value="X", about="Tolerance relative to A's values.")] = 0.0,
    as_json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Compare two files tensor by tensor.

    Exits 0 when they are the same, 1 when they differ, and 2 on failure.
    """
    from .._operations import diff as operation
    from .result_text import diff_text

    printer = Printer(as_json, quiet)
    try:
        with printer.working():
            result = operation.diff(printer.source(a), printer.source(b), atol, rtol)
    except CheckpointError as error:
        printer.error(b if b and b in error.message else a, error)
        raise typer.Exit(2) from None
    printer.result(result, diff_text(result))
    raise typer.Exit(0 if result.equal else 1)


_PASS_ON = {"allow_interspersed_args": False}
Command = Annotated[list[str], _path("SCRIPT [ARGS...]", "What you would write after `python`.")]
IsModule = Annotated[bool, _option("-m", about="SCRIPT is a module's name, as for `python -m`.")]
ProgramReport = Annotated[str | None, _option("--report", value="FILE", about="Write JSON there.")]


@app.command(context_settings=_PASS_ON)
def rehearse(
    command: Command,
    is_module: IsModule = False,
    report: ProgramReport = None,
    repair: Annotated[bool, _option("--repair", about="Make the repairs of `run` too.")] = False,
) -> None:
    """Find the lines of a program that would fail on a Mac, without one.

    This runs the program, on the CPU, and it really writes its files. Run only code that you trust.

    Exits 0 for no fault, 1 for faults or if it never used mps, and 2 if the program failed.
    """
    from . import programs

    with Printer(as_json=False, quiet=False).failures(None):
        raise typer.Exit(programs.rehearse(programs.named(command, is_module), report, repair))


@app.command(context_settings=_PASS_ON)
def run(
    command: Command,
    is_module: IsModule = False,
    device: Annotated[
        str, _option(value="auto|mps|cpu", about="What stands in for CUDA.")
    ] = "auto",
    report: ProgramReport = None,
) -> None:
    """Run a program written for CUDA, unedited (experimental).

    It has not yet been tried on an Apple GPU. The program really runs, and writes its files: run
    only code that you trust.

    Exits with the program's own code, or 2 if the device is absent.
    """
    from . import programs

    with Printer(as_json=False, quiet=False).failures(None):
        raise typer.Exit(programs.run(programs.named(command, is_module), report, device))


@app.command(context_settings=_PASS_ON)
def fix(
    command: Command,
    is_module: IsModule = False,
    write: Annotated[bool, _option("--write", about="Edit the files, and print no patch.")] = False,
    report: ProgramReport = None,
) -> None:
    """Print a patch that lets a program written for CUDA run on a Mac too.

    This runs the program, on the CPU, at least twice, and it really writes its files. Run only code
    that you trust. Ctrl-C ends a long run early.

    Exits 0 if no fault is left, 1 if some are, and 2 if the program failed.
    """
    from . import programs

    with Printer(as_json=False, quiet=False).failures(None):
        raise typer.Exit(programs.fix(programs.named(command, is_module), report, write))
