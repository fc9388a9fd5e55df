"""The stored formats, and turning what an older one holds into today's as it is opened.

Format 1 has no record of a run's images, and held images out by their names and the seed. Formats
1 and 2 store `null` for an option that was left to the defaults of the time. Format 3 stores the
value that was decided.
"""

from __future__ import annotations

import io
from typing import Any, Mapping, Sequence

from ipu_train.config.recipes import Given, Overrides
from ipu_train.errors import UserError
from ipu_train.lazy import np

FORMAT_VERSION = 3

_PHOTOGRAPHS = ("folder", "imagenet")
_CIFAR = ("cifar10", "cifar100")
_LEFT_TO_DEFAULTS = ("image-fit", "random-crop", "crop-padding", "flip", "pixel-norm")
# A run's config.yml has every option but run-dir. These five stand for the rest.
_ALWAYS_STORED = {"training", "seed", "prefetch-depth", "target-accuracy", "min-crop-area"}


def as_archive(arrays: Mapping[str, np.ndarray]) -> bytes:
    """Returns the content of an `.npz` file of these arrays."""
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)  # type: ignore[arg-type]
    return buffer.getvalue()


def check_version(source: object, version: int) -> None:
    if version > FORMAT_VERSION:
        raise UserError(
            f"{source} has format version {version}, from a newer ipu-train. Upgrade to open it."
        )


def upgraded_manifest(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Upgrades the content of `run.json`. An older run keeps the rules that it began with."""
    if stored["format_version"] > 2:
        return dict(stored)
    rules = {"chosen_by": "validation", "recalibrates_checkpoints": False}
    return {**stored, **rules, "has_record": stored["format_version"] > 1}


def upgraded_history(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Upgrades a checkpoint's history. In format 1, the accuracy alone chooses the best."""
    validations = [{"score": x["accuracy"], **x} for x in stored.get("validations", ())]
    return {**stored, "validations": validations} if validations else dict(stored)


def upgraded_recipes(recipes: Sequence[Overrides]) -> list[Overrides]:
    """Recipes, weakest first, with each `null` of a run's `config.yml` replaced by what it meant.

    Such a file is known by its content, since it may be copied, extended or given as `--config`.
    """
    merged = {name: given.raw for recipe in recipes for name, given in recipe.items()}
    meant = _earlier_defaults(merged)
    upgraded = [dict(recipe) for recipe in recipes]
    for recipe in filter(_is_stored, upgraded):
        where = recipe["seed"].where
        recipe.update({name: Given(meant[name], where) for name in left_unset(recipe)})
        if "validation" in recipe and recipe["validation"].raw == "false":
            recipe["tta"] = Given("false", where)  # It had no effect then, and is refused now.
    return upgraded


def left_unset(recipe: Overrides) -> list[str]:
    """The options that a run's `config.yml` leaves to the defaults. Another recipe gives none."""
    names = _LEFT_TO_DEFAULTS if _is_stored(recipe) else ()
    return [name for name in names if name not in recipe or recipe[name].raw is None]


def _is_stored(recipe: Overrides) -> bool:
    return "run-dir" not in recipe and set(recipe) >= _ALWAYS_STORED


def _earlier_defaults(options: Mapping[str, object]) -> dict[str, str]:
    is_photo, is_cifar = (options.get("dataset") in names for names in (_PHOTOGRAPHS, _CIFAR))
    is_whole = options.get("image-fit") == "squeeze" or options.get("synthetic-data")
    return {
        "image-fit": "crop" if is_photo else "squeeze",
        "random-crop": str(is_photo and not is_whole),
        "crop-padding": "4" if is_cifar else "0",
        "flip": str(is_photo or is_cifar),
        "pixel-norm": "imagenet" if is_photo else "per_image" if is_cifar else "unit",
    }
