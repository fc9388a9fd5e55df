"""Prints PyTorch's images a second.

`speed` runs this. It errs in PyTorch's favour: the batch is ready in memory, the update rule is
always SGD, and the processes exchange no gradients.
"""

from __future__ import annotations

import argparse
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from benchmarks import pytorch_networks
from ipu_train.cpu import usable_cores

_WARM_UPS = 2
_start_together: Any = None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=("threads", "processes"))
    parser.add_argument("--network", required=True, help="A function in pytorch_networks.py.")
    parser.add_argument("--precision", choices=("32.32", "bf16.32"), required=True)
    for name in ("image-size", "micro-batch-size", "global-batch-size", "updates"):
        parser.add_argument(f"--{name}", type=int, required=True)
    case, cores = parser.parse_args(), usable_cores()
    micro_batches = case.global_batch_size // case.micro_batch_size
    most = 1 if case.kind == "threads" else cores
    workers = max(n for n in range(1, most + 1) if micro_batches % n == 0)
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(workers, context, _join, (context.Barrier(workers),)) as pool:
        shares = [
            pool.submit(_measure, case, cores // workers, micro_batches // workers)
            for _ in range(workers)
        ]
        # The sum of rates spares a fast process the wait for a slow one.
        print(sum(share.result() for share in shares))


def _join(barrier: Any) -> None:
    global _start_together
    _start_together = barrier


def _measure(case: argparse.Namespace, threads: int, micro_batches: int) -> float:
    torch.set_num_threads(threads)
    model = getattr(pytorch_networks, case.network)()
    images = torch.randn(case.micro_batch_size, 3, case.image_size, case.image_size)
    images = images.to(memory_format=torch.channels_last)
    labels = torch.randint(10, (len(images),))
    trained = [x for x in model.parameters() if x.requires_grad]
    optimizer = torch.optim.SGD(trained, 0.01, 0.9, weight_decay=5e-4, nesterov=True, fused=True)

    def update(count: int) -> None:
        for _ in range(count):
            with torch.autocast("cpu", torch.bfloat16, enabled=case.precision == "bf16.32"):
                loss = torch.nn.functional.cross_entropy(model(images), labels, label_smoothing=0.1)
            (loss / count).backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(_WARM_UPS):
        update(min(micro_batches, 2))
    _start_together.wait(timeout=600)
    start = time.perf_counter()
    for _ in range(case.updates):
        update(micro_batches)
    return case.updates * micro_batches * len(images) / (time.perf_counter() - start)


if __name__ == "__main__":
    main()
