"""Showing how far a run is: a bar on a terminal, and a plain line now and then in a log file."""

from __future__ import annotations

import logging
import math
import time

from tqdm import tqdm

from ipu_train.training.timetable import Timetable

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 60


class ProgressDisplay:
    def __init__(self, timetable: Timetable, first_update: int, shown: bool) -> None:
        self._timetable = timetable
        self._shown = shown
        self._first_update = first_update
        self._began = self._last_line = time.perf_counter()
        self._bar = tqdm(
            total=timetable.total_updates,
            initial=first_update,
            bar_format="{desc} {percentage:3.0f}%|{bar}| {remaining} left{postfix}",
            smoothing=0.05,
            leave=False,
            mininterval=0.2,
            maxinterval=math.inf,
            miniters=1,
            disable=None if shown else True,
        )

    def show(self, update: int, loss: float, images_per_second: float) -> None:
        total, now = self._timetable.total_updates, time.perf_counter()
        begun, epochs = (math.ceil(self._timetable.epoch(x)) for x in (update, total))
        epoch = f"Epoch {begun}/{epochs}"
        figures = f"loss {loss:.3f}, {images_per_second:,.0f} images/s"
        if not self._bar.disable:
            self._bar.set_description_str(epoch, refresh=False)
            self._bar.set_postfix_str(figures, refresh=False)
            self._bar.update(update - self._bar.n)
        elif self._shown and now - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = now
            left = (now - self._began) / (update - self._first_update) * (total - update)
            done, remaining = 100 * update // total, tqdm.format_interval(left)
            log.info("%s, %d%% of the run, %s left: %s", epoch, done, remaining, figures)

    def close(self) -> None:
        self._bar.close()
