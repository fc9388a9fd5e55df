"""How many held-out images have their subject in training, on real sets, beside an earlier commit.

Each set is copied into class folders, with nothing that declares its subjects: once under its own
file names, and once under running numbers.
"""

from __future__ import annotations

import argparse
import csv
import shutil
import statistics
import tempfile
from pathlib import Path
from typing import Callable, Iterator, NamedTuple, Sequence

from benchmarks.measuring import ROOT, checkout, run_python


class Photo(NamedTuple):
    source: Path
    name: str
    label: str
    subject: str


def houses(folder: Path) -> Iterator[Photo]:
    """Ahmed and Moustafa's Houses dataset: four photos of a house, which is cheap or dear."""
    rows = (folder / "HousesInfo.txt").read_text().splitlines()
    prices = [float(row.split()[-1]) for row in rows if row.strip()]
    median = statistics.median(prices)
    for house, price in enumerate(prices, 1):
        for path in sorted(folder.glob(f"{house}_*.jpg")):
            yield Photo(path, path.name, "dear" if price > median else "cheap", str(house))


def expressions(folder: Path) -> Iterator[Photo]:
    """CK+ at 48 pixels, in a folder for each expression. A person shows several."""
    for path in sorted(folder.glob("*/*.png"), key=lambda x: x.name):
        yield Photo(path, path.name, path.parent.name, path.name.partition("_")[0])


def faces(folder: Path) -> Iterator[Photo]:
    """The ORL faces: ten photos of each of 40 people, whose class is their number's parity."""
    for path in sorted(folder.glob("s*/*.pgm")):
        person = path.parent.name
        yield Photo(path, f"{person}_{path.name}", str(int(person[1:]) % 2), person)


def pages(folder: Path) -> Iterator[Photo]:
    """Lines of early printed books, whose class is the book and whose subject is the page."""
    for path in sorted(folder.glob("*/GT/*.png")):
        book = path.parents[1].name
        yield Photo(path, path.name, book, f"{book}/{path.name.partition('_')[0]}")


SETS: dict[str, Callable[[Path], Iterator[Photo]]] = {
    read.__name__: read for read in (houses, expressions, faces, pages)
}


def write(photos: Sequence[Photo], folder: Path, is_numbered: bool) -> dict[str, str]:
    """Copies the photos into class folders. Gives the subject of each path."""
    subjects = {}
    for number, photo in enumerate(photos):
        name = f"IMG_{number:05}{photo.source.suffix}" if is_numbered else photo.name
        (folder / photo.label).mkdir(parents=True, exist_ok=True)
        shutil.copy(photo.source, folder / photo.label / name)
        subjects[f"{photo.label}/{name}"] = photo.subject
    return subjects


def leaked_share(source: Path, folder: Path, subjects: dict[str, str]) -> float:
    """Splits a folder with the code in `source`, by its defaults."""
    with tempfile.TemporaryDirectory() as scratch:
        table = Path(scratch, "split.csv")
        command = [str(source / "train.py"), "inspect", str(folder), "--output", str(table)]
        run_python(command, XDG_CACHE_HOME=scratch)
        rows = list(csv.DictReader(table.read_text().splitlines()))
    trained = {subjects[row["path"]] for row in rows if row["split"] == "train"}
    return statistics.mean(subjects[x["path"]] in trained for x in rows if x["split"] == "val")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", default="4e7a0e8", help="The commit to compare with.")
    parser.add_argument("--houses", type=Path, metavar="FOLDER", help=houses.__doc__)
    parser.add_argument("--expressions", type=Path, metavar="FOLDER", help=expressions.__doc__)
    parser.add_argument("--faces", type=Path, metavar="FOLDER", help=faces.__doc__)
    parser.add_argument("--pages", type=Path, metavar="FOLDER", help=pages.__doc__)
    arguments = parser.parse_args()
    given = {name: getattr(arguments, name) for name in SETS if getattr(arguments, name)}
    print(f"| Set | Images | Names | Leaked | At {arguments.against} |\n" + "|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        earlier = checkout(arguments.against, Path(scratch))
        for name, source in given.items():
            photos = list(SETS[name](source))
            for naming in ("own", "numbered"):
                folder = Path(scratch, name, naming)
                subjects = write(photos, folder, naming == "numbered")
                now, before = (leaked_share(x, folder, subjects) for x in (ROOT, earlier))
                print(
                    f"| {name} | {len(photos):,} | {naming} | {now:.0%} | {before:.0%} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
