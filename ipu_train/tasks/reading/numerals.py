"""Numbers as people type them: `$1,200`, `1 200,50` or `12.5%`."""

from __future__ import annotations

import re
from typing import Collection, Iterable, Mapping, NamedTuple

from ipu_train.errors import UserError
from ipu_train.tasks.reading.cells import NO_VALUE

#: The cells that stand for a missing number, in lower case.
_MISSING = {x.lower() for x in NO_VALUE} | {*"? - -- . \u2013 \u2014 none unknown".split()}
_SIGN = "[$£¥￥\u20a0-\u20bf]"
_MONEY = rf"[A-Z]{{0,2}}{_SIGN}|(?i:Rs|Rp|USD|EUR|GBP|INR|CHF)\.?"
_WORD = r"[^\W\d_]+[23]?"
_NUMERAL = re.compile(
    rf"(?P<sign>[-+]?)(?P<money>{_MONEY})?\s*(?P<inner_sign>-?)"
    r"(?P<digits>[.,]?\d(?:[\d.,'\u2019\s]*\d)?\.?)(?P<exponent>[eE][-+]?\d+)?"
    rf"\s*(?P<unit>%|{_MONEY}|°[CF]?|{_WORD}(?:(?:/|\.? ){_WORD})?\.?)?"
)
# Accountants write a loss in brackets.
_LOSS = re.compile(rf"\((.*{_SIGN}.*)\)")
# For each decimal sign. India groups the digits before the last three in twos.
_DIGITS = {
    decimal: re.compile(
        rf"(\d*|[1-9]\d{{0,2}}([{other}'\u2019\s])(?:\d{{3}}\2|\d\d,)*\d{{3}})(?:[{decimal}](\d*))?"
    )
    for decimal, other in (".,", ",.")
}
_WITH_DECIMAL_POINT = ("$", "US$", "£", "¥", "￥", "\u20b9")
_LARGEST = 3e38
# The share of a column's cells from which the others are taken for slips.
_MOSTLY = 0.8


class Numeral(NamedTuple):
    """A cell that is a number. `values` has it for each decimal sign under which it is one."""

    values: Mapping[str, float]
    digits: str
    unit: str

    @property
    def likely_value(self) -> float:
        return next(iter(self.values.values()))


def is_missing(cell: str) -> bool:
    return cell.lower() in _MISSING


def numeral(cell: str) -> Numeral | None:
    plain = cell.lstrip("'").replace("\u2212", "-")
    loss = _LOSS.fullmatch(plain)
    match = _NUMERAL.fullmatch(f"-{loss[1]}" if loss else plain)
    if not match:
        return None
    sign = "-" if "-" in match["sign"] + match["inner_sign"] else ""
    values = {}
    for decimal, pattern in _DIGITS.items():
        if parts := pattern.fullmatch(match["digits"]):
            whole = re.sub(r"\D", "", parts[1])
            values[decimal] = float(f"{sign}0{whole}.{parts[3] or 0}{match['exponent'] or ''}")
    unit = (match["money"] or "") + (match["unit"] or "")
    unit = unit if match["money"] else re.sub(r"(?<=\w\w)s$", "", unit)  # 1 year, 2 years
    return Numeral(values, match["digits"], unit) if values else None


def are_all_numbers(cells: Iterable[str]) -> bool:
    return all(numeral(x) for x in cells if not is_missing(x))


def are_mostly_numbers(cells: Collection[str]) -> bool:
    distinct = {x for x in set(cells) if not is_missing(x)}
    numbers = set(filter(numeral, distinct))
    filled = sum(x in distinct for x in cells)
    return bool(numbers) and sum(x in numbers for x in cells) >= _MOSTLY * filled


def read_numbers(lines: Mapping[str, int]) -> dict[str, float]:
    """Reads a column's distinct cells, by one decimal sign. Missing values are left out."""
    numerals = {}
    for cell in (x for x in lines if not is_missing(x)):
        found = numeral(cell)
        if found is None or abs(found.likely_value) > _LARGEST:
            raise UserError(
                f"line {lines[cell]}: {cell!r} is not a number. Correct it, or empty the cell. If "
                "the column holds classes, give --task single-label."
            )
        numerals[cell] = found
    _check_units(numerals, lines)
    decimal = _decimal_sign(numerals, lines)
    return {cell: x.values[decimal] for cell, x in numerals.items()}


def unit_of(cells: Iterable[str]) -> str:
    """Finds a column's currency or unit, which is empty if its numbers have none."""
    found = filter(None, map(numeral, dict.fromkeys(cells)))
    return next((x.unit for x in found if x.unit and x.likely_value), "")


def units_differ(first: str, second: str) -> bool:
    """Whether two tables' units contradict each other. Plain numbers may be in any unit."""
    return bool(first and second) and first.lower() != second.lower()


def _check_units(numerals: Mapping[str, Numeral], lines: Mapping[str, int]) -> None:
    units = {x.unit.lower(): cell for cell, x in reversed(list(numerals.items())) if x.likely_value}
    # 0.5 beside 50% may be either, but 1200 beside $900 is plain.
    if any(re.fullmatch(_MONEY, unit.upper()) for unit in units):
        units.pop("", None)
    if len(units) > 1:
        first, second, *_ = sorted(units.values(), key=lines.__getitem__)
        raise UserError(
            f"line {lines[second]}: {second!r} has another unit than {first!r} on line "
            f"{lines[first]}. Write all values in one unit."
        )


def _decimal_sign(numerals: Mapping[str, Numeral], lines: Mapping[str, int]) -> str:
    telling: dict[str, str] = {}
    for cell, found in numerals.items():
        if len(found.values) == 1:
            telling.setdefault(next(iter(found.values)), cell)
    if len(telling) > 1:
        first, second = telling.values()
        raise UserError(
            f"line {lines[second]}: {second!r} has another decimal sign than {first!r} on line "
            f"{lines[first]}. Write all values as in 1200.5."
        )
    doubtful = [cell for cell, x in numerals.items() if len(set(x.values.values())) > 1]
    if telling or not doubtful:
        return next(iter(telling), ".")
    if _have_decimal_point([numerals[x] for x in doubtful], len(doubtful) < len(numerals)):
        return "."
    low, high = sorted(numerals[doubtful[0]].values.values(), key=abs)
    raise UserError(
        f"line {lines[doubtful[0]]}: {doubtful[0]!r} could be {low:g} or {high:g}. Write the "
        "values with a decimal point, as few decimals as they need, and no sign between thousands."
    )


def _have_decimal_point(doubtful: Collection[Numeral], has_whole_numbers: bool) -> bool:
    """Whether numbers such as 1,200 and 1.234 are surely written in the English way."""
    ends_in_zero = [x.digits.endswith("0") for x in doubtful]
    # Whoever writes 950 without decimals does not write 1.2 with three.
    are_thousands = has_whole_numbers and any(ends_in_zero)
    if all("," in x.digits for x in doubtful):
        return are_thousands or any(x.unit in _WITH_DECIMAL_POINT for x in doubtful)
    is_money = any(re.fullmatch(_MONEY, x.unit) for x in doubtful)
    has_commas = any("," in x.digits for x in doubtful)
    return not (are_thousands or is_money or has_commas or all(ends_in_zero))
