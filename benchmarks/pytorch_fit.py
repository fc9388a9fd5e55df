"""Prints PyTorch's images a second, eager and compiled, once for each line that it reads.

`speed` runs this. It errs in PyTorch's favour: the batch is ready in memory, the update rule is
always SGD, and the processes, one for each core, exchange no gradients.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import sys
import time
from typing import Callable

import torch

from benchmarks import pytorch_networks
from ipu_train.cpu import has_bfloat16, usable_cores

# Runs so many micro-batches, and the update if it trains.
Step = Callable[[int], None]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--network", required=True, help="A function in pytorch_networks.py.")
    for name in ("image-size", "micro-batch-size", "global-batch-size"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--seconds", type=float, required=True, help="For each measurement.")
    parser.add_argument("--features", action="store_true", help="Only take the features.")
    case = parser.parse_args()
    torch.set_num_threads(1)
    # For features, the compiler may then pack the weights beforehand.
    torch._inductor.config.freezing = True
    # Compiling takes minutes, so only the precision that the CPU is fastest in gets it.
    fastest = "bfloat16" if has_bfloat16() else "float32"
    ways = dict.fromkeys([("float32", "eager"), (fastest, "eager"), (fastest, "compiled")])
    steps = {
        f"{precision}, {mode}": _step(case, precision == "bfloat16", mode == "compiled")
        for precision, mode in ways
    }
    for step in steps.values():
        step(1)  # Compiles once for all rounds and processes.
    for _ in sys.stdin:
        print(json.dumps({name: _speed(case, step) for name, step in steps.items()}), flush=True)


def _step(case: argparse.Namespace, bfloat16: bool, compiled: bool) -> Step:
    network = getattr(pytorch_networks, case.network)()
    model = network[:-1].eval() if case.features else network
    run = torch.compile(model) if compiled else model
    images = torch.randn(case.micro_batch_size, 3, case.image_size, case.image_size)
    images = images.to(memory_format=torch.channels_last)
    labels = torch.randint(10, (len(images),))
    trained = [x for x in model.parameters() if x.requires_grad]
    optimizer = torch.optim.SGD(trained, 0.01, 0.9, weight_decay=5e-4, nesterov=True, fused=True)

    def update(count: int) -> None:
        for _ in range(count):
            with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
                loss = torch.nn.functional.cross_entropy(run(images), labels, label_smoothing=0.1)
            (loss / count).backward()
        optimizer.step()
        optimizer.zero_grad()

    def embed(count: int) -> None:
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
            for _ in range(count):
                run(images)

    return embed if case.features else update


def _speed(case: argparse.Namespace, step: Step) -> float:
    """The sum of the processes' speeds, which spares a fast one the wait for a slow one."""
    cores = usable_cores()
    context = multiprocessing.get_context("fork")
    count = case.global_batch_size // case.micro_batch_size // cores
    speeds = context.Array("d", cores)
    ready = context.Barrier(cores)

    def measure(number: int) -> None:
        step(min(count, 2))  # A forked process has to copy the pages that it writes.
        ready.wait(timeout=600)
        start = time.perf_counter()
        images = 0
        while (seconds := time.perf_counter() - start) < case.seconds:
            step(count)
            images += count * case.micro_batch_size
        speeds[number] = images / seconds

    processes = [context.Process(target=measure, args=(number,)) for number in range(cores)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    if any(process.exitcode for process in processes):
        sys.exit("A process failed.")
    return sum(speeds[:])


if __name__ == "__main__":
    main()
