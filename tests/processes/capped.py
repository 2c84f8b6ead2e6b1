"""capped.py SECONDS ARGUMENT...: runs the command with that much CPU time, and prints its costs.

On Linux a child's peak memory starts from its parent's, so the parent must be as small as this.
"""

import json
import resource
import subprocess
import sys

seconds = int(sys.argv[1])


def cap():
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


command = [sys.executable, "-m", "ckptconv", *sys.argv[2:]]
done = subprocess.run(command, capture_output=True, text=True, preexec_fn=cap, check=False)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
costs = {
    "code": done.returncode,
    "errors": done.stderr[-2000:],
    "seconds": usage.ru_utime + usage.ru_stime,
    "mib": usage.ru_maxrss >> (20 if sys.platform == "darwin" else 10),
}
print(json.dumps(costs))
