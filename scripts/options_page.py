"""Writes docs/options.md from the options' declarations: `python -m scripts.options_page`."""

from __future__ import annotations

import itertools
from pathlib import Path

from ipu_train.cli.parser import describe
from ipu_train.training.settings import OPTIONS

PAGE = Path(__file__).resolve().parents[1] / "docs" / "options.md"
_INTRODUCTION = """\
# Options

Each is a flag (`--num-epochs 3`) and a [recipe](recipes.md) key (`num-epochs: 3`). Switches are off
unless a default is given. A resumed run may differ in those marked *.
`python -m scripts.options_page` writes this page.
"""


def render() -> str:
    lines = [_INTRODUCTION]
    for group, options in itertools.groupby(OPTIONS.values(), lambda option: option.group):
        lines += [f"## {group}", "", "| Option | Meaning |", "|---|---|"]
        lines += [f"| `{x.name}`{' *' * x.may_change} | {describe(x)} |" for x in options]
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(render())
