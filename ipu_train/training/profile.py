"""`--profile`: where an update's time goes, and whether the input pipeline keeps up."""

from __future__ import annotations

import contextlib
import logging
import time

from ipu_train.errors import UserError
from ipu_train.model import weights as model_weights
from ipu_train.runtime.base import Progress
from ipu_train.runtime.tracing import OpTimes, timing_ops
from ipu_train.training.build import Job

log = logging.getLogger(__name__)

_WARM_UP_UPDATES = 3
_TRACED_UPDATES = 5
_LISTED_OPS = 10
_PIPELINE_SECONDS = 1.0
# Handing a batch over takes some time even when it is ready.
_TOLERATED_WAIT = 0.05


def profile(job: Job, first_update: int) -> str:
    """Takes a few updates and undoes them, so that the run goes on as it would have."""
    if job.plan.runtime.on_ipu:
        raise UserError(
            "--profile times ops on a CPU or GPU. For an IPU, set autoReport.all in "
            "POPLAR_ENGINE_OPTIONS and open the report in PopVision."
        )
    log.info("Profiling %d updates, which do not count towards the run.", _TRACED_UPDATES)
    state = job.runtime.state()
    saved = model_weights.read(state)
    times, seconds = _trace_updates(job, first_update)
    model_weights.write(state, saved)
    speed = job.plan.stream.global_batch_size / job.runtime.cluster.size / seconds
    heading = f"An update takes {1000 * seconds:,.1f} ms while traced: {speed:,.0f} images/s here."
    return "\n".join([heading, "", *_table(times), "", _verdict(times, _pipeline_speed(job)), ""])


def _trace_updates(job: Job, first_update: int) -> tuple[OpTimes, float]:
    """The ops' times, and the seconds of one update."""
    updates = range(first_update, first_update + _WARM_UP_UPDATES + _TRACED_UPDATES)
    times = OpTimes()
    moments: list[float] = []
    with contextlib.ExitStack() as stack:

        def listen(_: Progress) -> bool:
            nonlocal times
            if len(moments) == _WARM_UP_UPDATES - 1:
                times = stack.enter_context(timing_ops())
            moments.append(time.perf_counter())
            return True

        job.runtime.train(job.plan.stream, updates, 1, listen)
    return times, (moments[-1] - moments[_WARM_UP_UPDATES - 1]) / _TRACED_UPDATES


def _table(times: OpTimes) -> list[str]:
    kinds = sorted(times.seconds, key=times.seconds.__getitem__, reverse=True)
    groups = {kind: [kind] for kind in kinds[:_LISTED_OPS]}
    groups[f"{len(kinds[_LISTED_OPS:])} other types"] = kinds[_LISTED_OPS:]
    total = sum(times.seconds.values())
    lines = [f"{'Per update, over all threads':32} {'share':>6} {'ms':>9} {'calls':>7}"]
    for label, members in groups.items():
        seconds = sum(times.seconds[kind] for kind in members)
        calls = sum(times.calls[kind] for kind in members) / _TRACED_UPDATES
        milliseconds = 1000 * seconds / _TRACED_UPDATES
        lines.append(f"{label:32} {seconds / total:6.1%} {milliseconds:9.1f} {calls:7,.0f}")
    return lines


def _pipeline_speed(job: Job) -> float:
    """The images a second of one lane's pipeline, with nothing else running."""
    size = job.plan.runtime.batch.micro_batch_size
    batches = iter(
        job.plan.stream.micro_batches(size, range(job.plan.stream.global_batch_size // size))
    )
    next(batches)
    start = time.perf_counter()
    count = 0
    while time.perf_counter() - start < _PIPELINE_SECONDS:
        next(batches)
        count += size
    return count / (time.perf_counter() - start)


def _verdict(times: OpTimes, pipeline_speed: float) -> str:
    share = times.waiting_seconds / (times.waiting_seconds + sum(times.seconds.values()))
    figures = (
        f"Waiting for it takes {share:.1%} of the time. Alone, it gives {pipeline_speed:,.0f} "
        "images/s."
    )
    if share <= _TOLERATED_WAIT:
        return f"The input pipeline keeps up. {figures}"
    return (
        f"The input pipeline does not keep up. {figures}\nIf no other program is using the cores, "
        "smaller images, a faster disk or a higher pipeline-num-parallel may help."
    )
