"""What activation adds to `import torch`, and how long the first build takes.

python benchmarks/start_up.py
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time

import harness

from npusim.activate import environment

ROUNDS = 41


def seconds(arguments: list[str], variables: dict[str, str]) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], env=os.environ | variables, check=True)
    return time.perf_counter() - start


def import_seconds(variables: dict[str, str]) -> float:
    return seconds(["-c", "import torch, os; os._exit(0)"], variables)


def main() -> None:
    sides = (environment({}), {})
    harness.alternate(import_seconds, *sides, 1)  # To warm up.
    pairs = harness.alternate(import_seconds, *sides, ROUNDS)
    added = statistics.median(activated - plain for activated, plain in pairs)
    alone = statistics.median(plain for _, plain in pairs)
    print(f"activation adds {added:.2f} s to the {alone:.2f} s of `import torch` (target 0.3 s)")
    with tempfile.TemporaryDirectory() as cache:
        took = seconds(["-m", "npusim", "build"], {"NPUSIM_CACHE_DIR": cache})
    print(f"the first build takes {took:.0f} s on {os.cpu_count()} cores (target 90 s on two)")


if __name__ == "__main__":
    main()
