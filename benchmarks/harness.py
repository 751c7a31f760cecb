"""Measures two things side by side. Every figure is a ratio on this host, never the hardware's."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import TypeVar

Work = Callable[[], object]
Side = TypeVar("Side")


def _seconds(work: Work, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        work()
    return (time.perf_counter() - start) / calls


def alternate(
    measure: Callable[[Side], float], ours: Side, baseline: Side, rounds: int
) -> list[tuple[float, float]]:
    """Each round's figures for the two sides, which take turns to go first."""
    pairs = []
    for index in range(rounds):
        if index % 2:
            pairs.append((measure(ours), measure(baseline)))
        else:
            first = measure(baseline)
            pairs.append((measure(ours), first))
    return pairs


def compare(
    title: str, ours: Work, baseline: Work, *, target: float | None = None, rounds: int = 31
) -> float:
    """Prints and returns the median ratio of the two times, taken in alternating order."""
    for _ in range(3):
        once = max(_seconds(ours, 1), _seconds(baseline, 1))
    calls = max(1, round(0.03 / once))
    pairs = alternate(lambda work: _seconds(work, calls), ours, baseline, rounds)
    ratio = statistics.median(a / b for a, b in pairs)
    first, second = (statistics.median(column) * 1e6 for column in zip(*pairs, strict=True))
    show(title, ratio, f"{first:,.1f} us / {second:,.1f} us", target)
    return ratio


def show(title: str, ratio: float, detail: str, target: float | None = None) -> None:
    verdict = (
        "" if target is None else f"target {target}x: {'met' if ratio <= target else 'MISSED'}"
    )
    print(f"{title:<52}{ratio:6.2f}x  {detail:<34}{verdict}", flush=True)


def resident_memory(field: str = "VmRSS") -> int:
    """This process's resident bytes; "VmHWM" gives their peak."""
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith(field))


def number_from_child(*arguments: str) -> float:
    """Runs this script again with the arguments, and returns the number that it prints last."""
    command = [sys.executable, sys.argv[0], *arguments]
    return float(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.split()[-1])
