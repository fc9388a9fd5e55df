"""Upgrading the options in `config.yml`, where `null` once meant the default of the time."""

from __future__ import annotations

from typing import Mapping, Sequence

from ipu_train.config.recipes import Given, Overrides

_PHOTOGRAPHS = ("folder", "imagenet")
_CIFAR = ("cifar10", "cifar100")
_LEFT_TO_DEFAULTS = ("image-fit", "random-crop", "crop-padding", "flip", "pixel-norm")
# A run's config.yml has every option but run-dir. These five stand for the rest.
_ALWAYS_STORED = {"training", "seed", "prefetch-depth", "target-accuracy", "min-crop-area"}


def upgraded_recipes(recipes: Sequence[Overrides]) -> list[Overrides]:
    """Recipes, weakest first, with each `null` of a run's `config.yml` replaced by what it meant.

    Such a file is known by its content, since it may be copied, extended or given as `--config`.
    """
    merged = {name: given.raw for recipe in recipes for name, given in recipe.items()}
    meant = _defaults_of_format_2(merged)
    upgraded = [dict(recipe) for recipe in recipes]
    for recipe in filter(_is_stored, upgraded):
        where = recipe["seed"].where
        recipe.update({name: Given(meant[name], where) for name in left_unset(recipe)})
        recipe.setdefault("task", Given("single-label", where))
        if "validation" in recipe and recipe["validation"].raw == "false":
            recipe["tta"] = Given("false", where)  # It had no effect then, and is refused now.
    return upgraded


def left_unset(recipe: Overrides) -> list[str]:
    """The options that a run's `config.yml` leaves to the defaults. Another recipe gives none."""
    names = _LEFT_TO_DEFAULTS if _is_stored(recipe) else ()
    return [name for name in names if name not in recipe or recipe[name].raw is None]


def without_later_choices(
    asked: Mapping[str, object], stored: Mapping[str, object]
) -> dict[str, object]:
    """Gives the `asked` options as a run of format 3 or less had them, before `finetune` chose."""
    options = {**asked, "fit-shape": stored["fit-shape"]}
    if asked["model-name"] == "auto" and stored["model-name"] == "dinov2_small_multipool":
        options["model-name"] = stored["model-name"]
    if asked["effort"] == "normal":
        options["effort"] = None
    return options


def _is_stored(recipe: Overrides) -> bool:
    return "run-dir" not in recipe and set(recipe) >= _ALWAYS_STORED


def _defaults_of_format_2(options: Mapping[str, object]) -> dict[str, str]:
    is_photo, is_cifar = (options.get("dataset") in names for names in (_PHOTOGRAPHS, _CIFAR))
    is_whole = options.get("image-fit") == "squeeze" or options.get("synthetic-data")
    return {
        "image-fit": "crop" if is_photo else "squeeze",
        "random-crop": str(is_photo and not is_whole),
        "crop-padding": "4" if is_cifar else "0",
        "flip": str(is_photo or is_cifar),
        "pixel-norm": "imagenet" if is_photo else "per_image" if is_cifar else "unit",
    }
