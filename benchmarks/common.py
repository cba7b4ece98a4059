"""What all benchmarks share: one thread, one way to time, one way to measure memory, one table."""

import argparse
import multiprocessing
import os
import resource
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from threadpoolctl import threadpool_limits


def setup(description: str | None, threads: int = 1) -> torch.device:
    """Read --device from the command line and hold every library to `threads` threads."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", default="cpu", help="where torchznn runs; peers stay on the CPU")
    device = torch.device(parser.parse_known_args()[0].device)
    os.environ["OMP_NUM_THREADS"] = str(threads)
    # XLA sizes its pool by the cores that it may use.
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-threads:])
    torch.set_num_threads(threads)
    threadpool_limits(threads)
    return device


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    """The seconds that one call takes, and its result."""
    start = time.perf_counter()
    result = work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start, result


def best_time(work: Callable[[], Any], repeats: int = 5) -> float:
    """The least time of `repeats` calls, after one call to warm up."""
    work()
    return min(timed(work)[0] for _ in range(repeats))


def _measure(work: Callable[..., Any], arguments: tuple) -> tuple[float, float, Any]:
    seconds, result = timed(lambda: work(*arguments))
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, result


def in_fresh_process(work: Callable[..., Any], *arguments: Any) -> tuple[float, float, Any]:
    """Seconds, peak memory of the whole process in MiB, and the result of a top-level function."""
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        return pool.apply(_measure, (work, arguments))


def report(title: str, header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """Print a Markdown table."""
    print(f"\n### {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(f"{x:.3g}" if isinstance(x, float) else str(x) for x in row) + " |", flush=True)
