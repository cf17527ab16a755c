"""Another process that works on the GPU."""

import contextlib
import subprocess
import sys

WORK = """
import random, sys, time, torch
matrix, longest_pause = torch.randn(4096, 4096, device="cuda"), float(sys.argv[1])
(matrix @ matrix).sum().item()
random.seed(0)
print(flush=True)
while True:
    end = time.monotonic() + random.uniform(0.2, 3)
    while time.monotonic() < end:
        (matrix @ matrix).sum().item()
    time.sleep(random.uniform(0, longest_pause))
"""


@contextlib.contextmanager
def neighbour(longest_pause=0):
    """It works in bursts of 0.2 to 3 seconds."""
    with subprocess.Popen([sys.executable, "-c", WORK, str(longest_pause)], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline(), "The neighbour could not start."
            yield
        finally:
            process.kill()
