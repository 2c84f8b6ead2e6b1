"""Convert a folder of checkpoints on a Dask cluster.

    python dask_zoo.py SOURCES OUTPUTS [SCHEDULER_ADDRESS]

Every worker needs ckptconv, and must see both folders under the same paths. Without an address,
the cluster is two processes on this machine.
"""

import sys
from pathlib import Path

from dask.distributed import Client, as_completed

import ckptconv

SUFFIXES = {".pt", ".pth", ".ckpt", ".safetensors"}


def convert_zoo(client: Client, zoo: Path, out: Path) -> int:
    """Return how many files failed. One that fails does not stop the others."""
    sources = sorted(path for path in zoo.rglob("*") if path.suffix in SUFFIXES)
    outputs = [out / source.relative_to(zoo) for source in sources]
    futures = client.map(ckptconv.convert, sources, outputs, update=True, pure=False)
    source_of, failed = dict(zip(futures, sources, strict=True)), 0
    for future in as_completed(futures):
        try:
            report = future.result()
            print(f"{report.source}: {'up to date' if report.up_to_date else 'converted'}")
        except ckptconv.CheckpointError as error:
            print(f"{source_of[future]}: {type(error).__name__}: {error}")
            failed += 1
    return failed


def connect(address: str | None = None) -> Client:
    if address:
        return Client(address)
    # Dask serves HTTP even with no dashboard, and by default does so on every interface.
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    return Client(n_workers=2, scheduler_kwargs={"dashboard": False}, **loopback)


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    with connect(*sys.argv[3:]) as client:
        failures = convert_zoo(client, Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve())
    sys.exit(1 if failures else 0)
