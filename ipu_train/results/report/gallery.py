"""The report's images: mistakes, suspect labels, and images that are worth labelling."""

from __future__ import annotations

import contextlib
import itertools
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Sequence

import numpy as np
from PIL import Image

from ipu_train.cpu import usable_cores
from ipu_train.data.examples import Examples
from ipu_train.data.images.decoding import read_image
from ipu_train.data.images.formats import UnreadableError
from ipu_train.data.images.store import FolderImages
from ipu_train.data.label_table import LabelTable, path_cell
from ipu_train.data.pipeline import plain_batches
from ipu_train.files import as_cell
from ipu_train.model.architecture import Architecture
from ipu_train.results import overlays
from ipu_train.results.heatmaps import Explainer
from ipu_train.results.prediction import Answers
from ipu_train.results.report import charts
from ipu_train.tasks.evaluation import Mistakes

#: A gallery shows this many images, and the first of them have heat maps.
MOST_SHOWN = 96
_MOST_EXPLAINED = 24
# A model with more weights than this gets fewer heat maps, since each takes it longer.
_WEIGHTS_FOR_ALL = 25_000_000
_FEWEST_EXPLAINED = 6
_MOST_OFFERED = 48
_SIDE = 448


@dataclass(frozen=True)
class Card:
    """An image with its label and the model's answer, both as text.

    `row` is its place in the table of labels, if there is one, and `suggested` the answer as the
    cells of such a row. An image with no label has a `new_row` in its place.
    """

    name: str
    label: str | None
    predicted: str
    probability: str
    suggested: Sequence[str]
    row: int | None = None
    new_row: Sequence[str] | None = None
    image: str | None = None
    heatmap: str | None = None


def heat_map_count(weight_count: int) -> int:
    """How many of the worst mistakes get a heat map, for a model with so many weights."""
    affordable = _MOST_EXPLAINED * _WEIGHTS_FOR_ALL // max(weight_count, 1)
    return min(max(affordable, _FEWEST_EXPLAINED), _MOST_EXPLAINED)


class Galleries:
    """Makes the cards of one run. Only a folder's images have a `table`, and can be relabelled."""

    def __init__(
        self, architecture: Architecture, examples: Examples, explainer: Explainer | None
    ) -> None:
        self._architecture = architecture
        self._examples = examples
        self._explainer = explainer
        self._explained = heat_map_count(explainer.weight_count) if explainer else 0
        self.table = None
        self._rows: dict[int, int] = {}
        if isinstance(examples.images, FolderImages):
            self._root = examples.images.root
            self.table = LabelTable.of(examples, self._root)
            self._rows = {
                x: place for place, x in enumerate(examples.rows[self.table.order].tolist())
            }

    def of_mistakes(self, examples: Examples, mistakes: Mistakes, explained: bool) -> list[Card]:
        """Describes each mistake. The worst get their images, and if `explained`, heat maps."""
        cards = []
        for index, label, suggested, probability in zip(*mistakes):
            card = self._card(examples.name(index), suggested, probability)
            row = self._rows.get(int(examples.rows[index]))
            cards.append(replace(card, label=self._described(label), row=row))
        shown = mistakes.images[: MOST_SHOWN if self.table else _MOST_EXPLAINED]
        if not len(shown):
            return cards
        batches = plain_batches(examples, self._architecture.preprocessing, shown, len(shown))
        inputs = next(iter(batches))[0].numpy()
        photos = self._photos([card.name for card in cards[: len(shown)]], inputs)
        count = self._explained if explained else self._explained // 3
        return self._illustrated(cards, photos, inputs[:count])

    def of_unlabelled(self, answers: Answers) -> list[Card]:
        """Offers those of which the model is least sure, and among equals the least familiar."""
        task = self._architecture.task
        order = np.lexsort((answers.margins, -task.doubts(answers.values)))
        known = set(self._examples.all_digests.tolist())
        predicted = task.predicted(answers.values)
        preprocessing = self._architecture.preprocessing
        cards: list[Card] = []
        photos = []
        inputs = []
        for index in order:
            path = str(answers.names[index])
            decoded = read_image(path, preprocessing)
            if {decoded.digest, decoded.pixel_digest} & known:
                continue
            known.add(decoded.pixel_digest)
            card = self._card(path, predicted[index], math.nan)
            blanks = [""] * len(card.suggested)
            row = [path_cell(path, self._root), *blanks, "train", f"new{len(cards) + 1}"]
            cards.append(replace(card, new_row=row))
            photos.append(self._fitted(decoded.image, decoded.pixels.shape))
            inputs.append(preprocessing.prepare(decoded.pixels))
            if len(cards) == _MOST_OFFERED:
                break
        return self._illustrated(cards, photos, np.array(inputs[: self._explained // 3]))

    def _card(self, name: str, predicted: np.ndarray, probability: float) -> Card:
        columns = self._architecture.task.reader.columns(
            predicted[None], self._architecture.classes
        )
        return Card(
            name=name,
            label=None,
            predicted=self._described(predicted),
            probability="" if math.isnan(probability) else f"{probability:.0%}",
            suggested=[as_cell(cell) for (cell,) in columns.values()],
        )

    def _described(self, target: np.ndarray) -> str:
        return self._architecture.task.describe(target, self._architecture.classes) or "none"

    def _photos(
        self, names: Sequence[str], inputs: np.ndarray
    ) -> list[tuple[Image.Image, tuple[float, ...]]]:
        """Gives each image as its file has it, or else as the model saw it, and the box seen."""
        preprocessing = self._architecture.preprocessing

        def photo(name: str, pixels: np.ndarray) -> tuple[Image.Image, tuple[float, ...]]:
            if self.table:
                with contextlib.suppress(UnreadableError):
                    decoded = read_image(name, preprocessing)
                    return self._fitted(decoded.image, decoded.pixels.shape)
            image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
            return overlays.shown(image, _SIDE), (0, 0, 1, 1)

        with ThreadPoolExecutor(usable_cores()) as pool:
            return list(pool.map(photo, names, inputs))

    def _fitted(
        self, image: Image.Image, shape: Sequence[int]
    ) -> tuple[Image.Image, tuple[float, ...]]:
        return overlays.shown(image, _SIDE), self._architecture.preprocessing.seen_box(shape[:2])

    def _illustrated(
        self,
        cards: Sequence[Card],
        photos: Sequence[tuple[Image.Image, tuple[float, ...]]],
        explained: np.ndarray,
    ) -> list[Card]:
        maps = self._explainer(explained) if self._explainer else explained[:0]
        result = list(cards)
        for place, ((photo, box), heat) in enumerate(itertools.zip_longest(photos, maps)):
            heatmap = None if heat is None else charts.photo(overlays.overlaid(photo, heat, box))
            result[place] = replace(cards[place], image=charts.photo(photo), heatmap=heatmap)
        return result
