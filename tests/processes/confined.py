"""confined.py BYTES ARGUMENT...: the command, writing no file past BYTES, and not privileged."""

import ctypes
import os
import resource
import sys

from ckptconv._cli import main

size = int(sys.argv.pop(1))
sys.dont_write_bytecode = True
resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
if os.geteuid() == 0 and sys.platform == "linux":
    # Another user might not be able to read this Python, so stay root and drop its capabilities.
    header, none = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert ctypes.CDLL(None).capset(header, none) == 0
main()
