"""What a data source declares, and what it is asked for."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Callable, Mapping, Sequence

from ipu_train.data.splits import ImageData
from ipu_train.errors import UserError


@dataclass(frozen=True)
class Request:
    """The last three are for scoring a trained model.

    The data may then hold any of its `known_classes`. A folder without a validation part gives a
    share of each class if it `holds_out`, and otherwise all its pictures. `split` is `validation`
    or `test`.
    """

    name: str
    root: Path
    input_size: int
    seed: int
    validation_share: float
    skip_unreadable: bool
    known_classes: Sequence[str] | None = None
    holds_out: bool = True
    split: str = "validation"


@dataclass(frozen=True)
class Source:
    """`classes` and `sizes`, of the training and validation parts, also shape synthetic data.

    `centre_share` is the part of a picture's shorter side that is classified, and None squeezes all
    of it into the input. `augmentation` gives values to the transforms' options that a recipe
    leaves unset.
    """

    load: Callable[[Request], ImageData]
    shape: tuple[int, int, int]
    classes: Sequence[str]
    sizes: tuple[int, int]
    pixel_norm: str
    centre_share: float | None = None
    augmentation: Mapping[str, Any] = field(default_factory=dict)


def numbered_classes(count: int) -> list[str]:
    return [str(number) for number in range(count)]


def no_test_split(request: Request) -> UserError:
    return UserError(
        f"There is no test split in {request.root}. Put its class folders in "
        f"{request.root / 'test'}, or score the validation split."
    )
