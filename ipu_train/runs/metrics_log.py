"""Where log events go: `metrics.jsonl`, and TensorBoard and Weights & Biases on request."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import logging
import math
import os
from pathlib import Path
from typing import Any, Callable, Dict, Iterable, Iterator, Mapping

from ipu_train.errors import RunError, UserError
from ipu_train.files import reporting_write_errors, write_bytes
from ipu_train.lazy import tf
from ipu_train.runs.directory import RunDirectory
from ipu_train.runs.settings import SinkSettings

log = logging.getLogger(__name__)

Event = Dict[str, Any]


def check_extras(settings: SinkSettings) -> None:
    for extra in ("tensorboard", "wandb"):
        # Weights & Biases leaves a folder of its own name, which Python takes for a package.
        found = importlib.util.find_spec(extra) if getattr(settings, extra) else None
        if getattr(settings, extra) and not (found and found.origin):
            raise UserError(f'--{extra} needs its extra: pip install ".[{extra}]" in the checkout.')


def read_events(path: Path) -> list[Event]:
    return [event for _, event in _read_lines(path) if event]


def _read_lines(path: Path) -> Iterator[tuple[bytes, Event | None]]:
    """Each line with its event, less a last one that a killed process left unfinished."""
    lines = path.read_bytes().splitlines(keepends=True) if path.is_file() else []
    foreign = []
    for number, line in enumerate(lines, 1):
        event = _event(line)
        if event or (line.strip() and (line.endswith(b"\n") or not line.startswith(b'{"u'))):
            if event is None:
                foreign.append(number)
            yield line.rstrip(b"\r\n"), event
    if foreign:
        log.warning("%s, line %d is no log event of a run, and is passed over.", path, foreign[0])


def _event(line: bytes) -> Event | None:
    try:
        event = json.loads(line)
        is_numeric = all(isinstance(x, (int, float, type(None))) for x in event.values())
        return event if is_numeric and event["update"] >= 0 <= event["epoch"] else None
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        return None


def _without_nan(event: Event) -> Event:
    """Replaces each value that is not finite by None, since JSON has no NaN."""
    return {name: value if math.isfinite(value) else None for name, value in event.items()}


class MetricsLogger(contextlib.ExitStack):
    """Writes a run's log events to `metrics.jsonl` and to each sink that is asked for."""

    def __init__(
        self,
        directory: RunDirectory,
        settings: SinkSettings,
        options: Mapping[str, object],
        last_logged: int,
    ) -> None:
        super().__init__()
        self._path = directory.metrics
        # Events after the checkpoint that the run resumes from are about to happen again.
        lines = _read_lines(self._path)
        self._rewrite(
            [line for line, event in lines if not event or event["update"] <= last_logged]
        )
        self._sinks: list[Callable[[Event], None]] = []
        if settings.tensorboard:
            self._sinks.append(self._tensorboard(directory.path / "tensorboard"))
        if settings.wandb:
            self._sinks.append(self._wandb(directory, settings, options))

    def write(self, event: Event) -> None:
        event = _without_nan(event)
        with reporting_write_errors(self._path), self._path.open("a") as file:
            file.write(f"{json.dumps(event)}\n")
        self._send(event)

    def amend(self, late: Iterable[Event]) -> None:
        """Adds figures to the events of their updates. An update without an event gets one."""
        lines = list(_read_lines(self._path))
        events = {event["update"]: event for _, event in lines if event}
        for event in map(_without_nan, late):
            known = events.setdefault(event["update"], {})
            news = {name: value for name, value in event.items() if name not in known}
            known.update(news)
            if news:
                # TensorBoard would take an earlier point of the epochs' curve for a restart.
                news.pop("epoch", None)
                self._send({**news, "update": event["update"]})
        foreign = [line for line, event in lines if not event]
        self._rewrite([*(json.dumps(events[x]).encode() for x in sorted(events)), *foreign])

    def _rewrite(self, lines: Iterable[bytes]) -> None:
        write_bytes(self._path, b"".join(line + b"\n" for line in lines))

    def _send(self, event: Event) -> None:
        for sink in self._sinks:
            sink({name: value for name, value in event.items() if value is not None})

    def _tensorboard(self, folder: Path) -> Callable[[Event], None]:
        writer = tf.summary.create_file_writer(str(folder))
        self.callback(writer.close)

        def write(event: Event) -> None:
            with writer.as_default(step=event.pop("update")):
                for name, value in event.items():
                    tf.summary.scalar(name, value)
            writer.flush()

        return write

    def _wandb(
        self, directory: RunDirectory, settings: SinkSettings, options: Mapping[str, object]
    ) -> Callable[[Event], None]:
        import wandb

        try:
            run = wandb.init(
                dir=str(directory.path),
                id=os.environ.get("WANDB_RUN_ID") or directory.read_manifest().run_id,
                resume="allow",
                name=settings.wandb_run_name,
                tags=list(settings.wandb_tags),
                config=dict(options),
                allow_val_change=True,  # A resumed run may have more epochs.
            )
        except wandb.Error as error:
            raise RunError(
                f"Weights & Biases: {error} Log in, or set WANDB_MODE=offline."
            ) from None
        self.callback(run.finish)
        # Its own step cannot go back, as a late score's does.
        run.define_metric("*", step_metric="update")
        return run.log
