"""Prints PyTorch's images a second, or those that a large convolution's rate would allow.

`speed` runs this. It errs in PyTorch's favour: the batch is ready in memory, and the processes
exchange no gradients.
"""

from __future__ import annotations

import argparse
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any, Callable

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import pytorch_networks
from ipu_train.cpu import usable_cores

_NETWORKS = {
    "cifar_resnet20": (pytorch_networks.cifar_resnet20, 32),
    "resnet50": (pytorch_networks.resnet50, 224),
}
_WARM_UPS = 2
_CONVOLUTIONS = 20
_start_together: Any = None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=("threads", "processes", "ceiling"))
    parser.add_argument("--model-name", choices=_NETWORKS, required=True)
    parser.add_argument("--precision", choices=("32.32", "bf16.32"), required=True)
    for name in ("micro-batch-size", "global-batch-size", "updates"):
        parser.add_argument(f"--{name}", type=int, required=True)
    case, cores = parser.parse_args(), usable_cores()
    micro_batches = case.global_batch_size // case.micro_batch_size
    most = {"threads": 1, "processes": min(cores, micro_batches), "ceiling": cores}[case.kind]
    workers = max(n for n in range(1, most + 1) if micro_batches % n == 0 or case.kind == "ceiling")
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
    build, side = _NETWORKS[case.model_name]
    model, images = build(), _images(case.micro_batch_size, 3, side)
    bfloat16 = case.precision == "bf16.32"
    if case.kind == "ceiling":
        operations = _operations(lambda: model(images).sum().backward()) / len(images)
        return _convolution_rate(torch.bfloat16 if bfloat16 else torch.float32) / operations
    labels = torch.randint(10, (len(images),))
    optimizer = torch.optim.SGD(
        model.parameters(), 0.01, 0.9, weight_decay=5e-4, nesterov=True, fused=True
    )

    def update() -> None:
        for _ in range(micro_batches):
            with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
                loss = torch.nn.functional.cross_entropy(model(images), labels, label_smoothing=0.1)
            (loss / micro_batches).backward()
        optimizer.step()
        optimizer.zero_grad()

    return micro_batches * len(images) * _calls_per_second(update, case.updates)


def _convolution_rate(dtype: torch.dtype) -> float:
    """Floating-point operations a second."""
    images, kernel = _images(8, 256, 28).to(dtype), _images(256, 256, 3).to(dtype)

    def convolve() -> None:
        torch.conv2d(images, kernel, padding=1)

    return _operations(convolve) * _calls_per_second(convolve, _CONVOLUTIONS)


def _images(count: int, channels: int, side: int) -> torch.Tensor:
    return torch.randn(count, channels, side, side).to(memory_format=torch.channels_last)


def _operations(work: Callable[[], None]) -> int:
    with FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()


def _calls_per_second(work: Callable[[], None], calls: int) -> float:
    for _ in range(_WARM_UPS):
        work()
    _start_together.wait(timeout=600)
    start = time.perf_counter()
    for _ in range(calls):
        work()
    return calls / (time.perf_counter() - start)


if __name__ == "__main__":
    main()
