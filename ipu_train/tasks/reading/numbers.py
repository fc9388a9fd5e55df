"""Reading a number for each image from each of some columns, and telling numbers from class ids."""

from __future__ import annotations

import collections
import re
from typing import Collection, Counter, Iterable, Iterator, Mapping, Sequence

from ipu_train.errors import UserError
from ipu_train.lazy import np
from ipu_train.tasks.reading import base, numerals
from ipu_train.tasks.reading import cells as text
from ipu_train.tasks.reading.base import Cells, Fit, Labels, OutputNames, TargetReader, Values
from ipu_train.tasks.reading.spelling import names_classes, words

_CLASS_WORDS = frozenset(
    """class classe classes category categories species breed diagnosis dx id ids idx index code
    type kind zip zipcode postcode sku""".split()
)
_QUANTITY_WORDS = frozenset(
    """price prices cost value amount rent salary income sales age years months days hours minutes
    seconds time duration count counts num total quantity weight mass height width length depth
    size area volume diameter distance angle speed temperature score rating percent percentage
    ratio rate density calories yield bmi usd eur kg cm mm""".split()
)
_FEW_VALUES = 10
_FEWEST_IN_CLASS = 4
_ENOUGH_FOR_A_SHAPE = 20
# The name of a column that has no header.
_UNTITLED = "value"


class NumberReader(TargetReader):
    def fit(self, cells: Cells) -> Fit:
        if cells.tag_separator:
            return Fit.NO
        if not all(map(numerals.are_mostly_numbers, cells.written)):
            return Fit.YES if _are_unreadable_amounts(cells) else Fit.NO
        if len(cells.columns) > 1:
            values = {x for column in cells.columns for x in column}
            if text.are_marks(values):
                return Fit.NO
            # Beside 0 and 1, -1 often marks a tag as uncertain.
            return Fit.MAYBE if text.are_marks(values - {"-1"}) else Fit.YES
        pairs = set(zip(cells.written[0], cells.columns[0]))
        spellings = ({x, y, f"{y}.0"} for x, y in pairs if not numerals.is_missing(x))
        if cells.is_export or all(any(x in cells.folders for x in each) for each in spellings):
            return Fit.NO
        return _fit_of_column(cells.titles[0], cells.written[0])

    def read(self, cells: Cells) -> Labels:
        names = _names(cells)
        columns = []
        for column in cells.written:
            values = numerals.read_numbers(cells.first_lines(column))
            columns.append([values.get(cell) for cell in column])
        units = {x: unit for x, unit in zip(names, map(numerals.unit_of, cells.written)) if unit}

        def label(row: Sequence[float]) -> Values:
            return Values.of(", ".join(map(_text, row)), dict(zip(names, row)), units=units)

        rows = [None if None in row else label(row) for row in zip(*columns)]
        blanks = (x for column in cells.written for x in set(column) if numerals.is_missing(x))
        return Labels(rows, text.less(blanks))

    def names(self, labels: Collection[str], source: str) -> list[str]:
        if len(labels) < 2:
            raise UserError(f"{source} gives every image the same value, so none can be learned.")
        return base.names_in(labels)

    def targets(self, origins: Mapping[str, str], names: Sequence[str]) -> np.ndarray:
        return OutputNames(names, "column", "columns").rows(origins)

    def units(self, origins: Iterable[tuple[str, str]], names: Sequence[str]) -> tuple[str, ...]:
        """Refuses tables that give one column in different units."""
        outputs = OutputNames(names, "column", "columns")
        units = [""] * len(names)
        for label, origin in origins:
            assert isinstance(label, Values)
            for name, unit in label.units.items():
                index = outputs.index(name, origin)
                if numerals.units_differ(units[index], unit):
                    raise UserError(
                        f"{origin}: {name} is in {unit} here, but in {units[index]} in another "
                        "table. Write all values in one unit."
                    )
                units[index] = unit
        return tuple(units) if any(units) else ()

    def columns(self, targets: np.ndarray, names: Sequence[str]) -> dict[str, list[str]]:
        return {name: list(map(_text, column)) for name, column in zip(names, targets.T)}

    def counts(self, targets: np.ndarray, outputs: int) -> np.ndarray:
        return np.full(outputs, len(targets))

    def summary(self, targets: np.ndarray, outputs: int) -> str:
        if outputs > 1 or not len(targets):
            return ""
        return f"values from {_shown(targets.min())} to {_shown(targets.max())}"

    def table(
        self, train: np.ndarray, validation: np.ndarray, names: Sequence[str]
    ) -> Iterator[str]:
        width = base.name_width(["Column", *names])
        yield f"{'Column':{width}}  {'Split':10}  {'Lowest':>12}  {'Median':>12}  {'Highest':>12}"
        for index, name in enumerate(names):
            for split, targets in (("Training", train), ("Validation", validation)):
                if len(targets):
                    values = np.quantile(targets[:, index], [0, 0.5, 1])
                    shown = "  ".join(f"{_shown(x):>12}" for x in values)
                    yield f"{name:{width}}  {split:10}  {shown}"
        yield ""


def _text(value: float) -> str:
    return np.format_float_positional(np.float32(value), trim="-")


def _shown(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _names(cells: Cells) -> list[str]:
    """The columns' names. A lone one whose header tells nothing is the training images' one."""
    if len(cells.titles) > 1:
        return [x or f"{_UNTITLED} {n}" for n, x in enumerate(cells.titles, 1)]
    name = cells.titles[0] or _UNTITLED
    is_unnamed = any(x == _UNTITLED or names_classes(x) for x in (name, *cells.known))
    return list(cells.known) if len(cells.known) == 1 and is_unnamed else [name]


def _are_unreadable_amounts(cells: Cells) -> bool:
    """Whether cells such as `ca. 120` are amounts. Those are to be refused, and are no classes."""
    column = cells.written[0]
    amounts = {x for x in column if re.search(r"\d", x)}
    are_many = len(amounts) > max(_ENOUGH_FOR_A_SHAPE, len(column) / 2)
    return are_many and len(cells.titles) == 1 and _names_quantity(cells.titles[0])


def _names_quantity(title: str) -> bool:
    return not _QUANTITY_WORDS.isdisjoint(words(title))


def _fit_of_column(title: str, column: Sequence[str]) -> Fit:
    cells = collections.Counter(column)
    found = {cell: x for cell in cells if (x := numerals.numeral(cell))}
    counts: Counter[float] = collections.Counter()
    for cell, numeral in found.items():
        counts[numeral.likely_value] += cells[cell]
    units = {x.unit for x in found.values()} - {""}
    is_quantity = _names_quantity(title)
    are_codes = not _CLASS_WORDS.isdisjoint(words(title))
    if any(x[0].isalpha() and x[-1].isalpha() for x in units) and not is_quantity:
        # `40x` and `2b` are names, and `12 kg` may be one.
        return Fit.MAYBE if len(units) == 1 and len(counts) > _ENOUGH_FOR_A_SHAPE else Fit.NO
    if not all(value.is_integer() for value in counts):
        return Fit.MAYBE if are_codes else Fit.YES
    is_padded = any(re.match(r"0\d", x.digits) for x in found.values())
    if are_codes or (is_padded and not is_quantity):
        return Fit.NO
    return _fit_of_whole_numbers(counts, title, is_quantity or bool(units))


def _fit_of_whole_numbers(counts: Counter[float], title: str, is_quantity: bool) -> Fit:
    """Tells measurements, which leave gaps or thin out, from class ids, which fill a range."""
    are_repeated = 2 * len(counts) <= sum(counts.values())
    density = len(counts) / (max(counts) - min(counts) + 1)
    if len(counts) <= _FEW_VALUES:
        return Fit.YES if is_quantity and density < 0.5 and not are_repeated else Fit.NO
    are_round = sum(value % 10 == 0 for value in counts) > len(counts) / 2
    if is_quantity:
        return Fit.YES
    is_label = "label" in title.lower() or "tag" in words(title)
    are_common = np.quantile(list(counts.values()), 0.25) >= _FEWEST_IN_CLASS
    if are_common and len(counts) <= _ENOUGH_FOR_A_SHAPE:
        return Fit.NO
    if density >= 0.05 and not are_round:
        may_count_classes = is_label or (min(counts) in (0, 1) and density >= 0.5) or not title
        return Fit.NO if may_count_classes and not _thin_out(counts) else Fit.MAYBE
    if is_label or not title:
        return Fit.NO if are_repeated and not are_round else Fit.MAYBE
    return Fit.YES if are_round or not are_repeated else Fit.MAYBE


def _thin_out(counts: Counter[float]) -> bool:
    """Whether both the lowest and the highest fifth of the range have few of the images."""
    if len(counts) < _ENOUGH_FOR_A_SHAPE:
        return False
    fifths = np.histogram(list(counts), 5, weights=list(counts.values()))[0]
    return bool(max(fifths[0], fifths[-1]) < fifths[1:-1].mean() / 2)
