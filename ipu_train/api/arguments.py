"""The arguments that several of the API's functions take."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, NamedTuple, Sequence, Union

from ipu_train.errors import UserError

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

PathLike = Union[str, "os.PathLike[str]"]
#: A file, a folder or an array of pixels, or several of those.
Images = Union[PathLike, "ArrayLike", Sequence[Union[PathLike, "ArrayLike"]]]
SPLITS = ("validation", "test")


class WantedAlarm(NamedTuple):
    positive: str
    false_alarm_rate: float


def check_split(split: str) -> None:
    if split not in SPLITS:
        raise UserError(f"split must be {' or '.join(SPLITS)}, not {split!r}.")


def wanted_alarm(
    positive: str | None, rate: float | str | None, checkpoint: PathLike | None
) -> WantedAlarm | None:
    """Checks `positive` and `false_alarm_rate`, which is a share, or a text such as `2%`."""
    if positive is None and rate is None:
        return None
    if positive is None or rate is None:
        raise UserError(
            "--positive and --false-alarm-rate go together, as in --positive defect "
            "--false-alarm-rate 2%."
        )
    if checkpoint is not None:
        raise UserError("--positive sets a threshold for the final model. Leave --checkpoint out.")
    text = str(rate).strip()
    try:
        share = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        share = 0
    if not 0 < share < 1:
        raise UserError(f"--false-alarm-rate is a share such as 0.02 or 2%, not {rate}.")
    return WantedAlarm(str(positive), share)
