"""Masks, archives, odd names and large files, as users' folders have them."""

import csv
import io
import re
import subprocess
import sys
import tarfile
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ipu_train import UserError
from ipu_train.data.images import scanning
from ipu_train.data.images.store import FolderImages
from ipu_train.data.preprocessing import Preprocessing
from ipu_train.files import as_cell
from tests import deadlines
from tests.commands import run_python
from tests.folders import counts, labelled, load, photo, save, sides, table, write


def classes_from(*names, encoding="utf-8", **options):
    paths = write(*(f"data/{number}.png" for number in range(3 * len(names))))
    rows = [["filename", "label"], *zip((Path(x).name for x in paths), names * 3)]
    with open("data/labels.csv", "w", encoding=encoding, newline="") as file:
        csv.writer(file).writerows(rows)
    return load(**options).classes


@pytest.mark.parametrize(
    ("photos", "masks"),
    [
        ("images/{1,2}.png", "masks/{1,2}.png"),
        ("images/{1,2}.png", "Ground Truth/{a,b}.png"),
        ("scans/{1,2}.png", "lung_masks/{1,2}_mask.png"),
        ("{1,2}.png", "{1_mask,2_mask_1}.png"),
        ("{1,2}.png", "mask_{1,2}.png"),
    ],
)
def test_masks_are_left_aside_and_counted(photos, masks):
    kept = write(f"data/{{a,b}}/{photos}")
    write(f"data/{{a,b}}/{masks}")
    data = load()
    assert sorted(labelled(data, ".")[0]) == kept
    assert data.provenance.skipped["a mask or another image made from the photo"] == 4


def test_masks_may_be_a_class():
    write("data/{faces,masks}/{1,2}.png", "data/masks/blue_mask.png")
    assert counts(load()) == (["faces", "masks"], 5, 0)


@pytest.mark.parametrize(
    "names",
    [
        (
            "clear primary",
            "clear primary water",
            "haze primary",
            "agriculture clear primary",
            "cloudy",
        ),
        ("A", "B", "A|B"),
        ("scab", "rust", "scab rust", "healthy"),
        ("cat;dog", "cat", "dog"),
        ("['cat']", "['cat', 'dog']"),
    ],
)
def test_cells_with_several_tags_are_cut_into_them(names):
    assert set(classes_from(*names)) == set(re.findall(r"\w+", " ".join(names)))


@pytest.mark.parametrize(
    "names",
    [
        ("golden retriever", "labrador retriever", "pug"),
        ("pneumonia", "viral pneumonia", "bacterial pneumonia", "normal"),
        ("apple", "rotten apple", "banana", "rotten banana"),
        ("red shirt", "blue shirt", "red dress", "blue dress"),
        ("non demented", "mild demented", "very mild demented"),
        ("tench, Tinca tinca", "goldfish, Carassius auratus"),
        ("EU", "AS", "NA"),
        ("-1", "1"),
    ],
)
def test_names_that_stay_classes(names):
    assert classes_from(*names) == sorted(names)


def test_a_column_of_tags_needs_less_evidence():
    write("data/{1,2,3}.png")
    table("image_name,tags / 1,clear primary / 2,clear primary water / 3,haze primary")
    assert load().classes == ["clear", "haze", "primary", "water"]
    table("image_name,tags / 1,golden retriever / 2,labrador retriever / 3,pug")
    assert len(load().classes) == 3


def test_na_is_refused_where_it_could_be_either():
    with pytest.raises(UserError, match="NA could be a class"):
        classes_from("EU", "ASIA", "NA")


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp1251", ("кошка", "собака")),
        ("shift_jis", ("正常", "異常")),
        ("cp1252", ("abîmé", "sain")),
        ("cp1252", ("café", "thé")),
        ("GBK", ("猫", "狗")),
    ],
)
def test_classes_in_a_code_page_are_refused_until_it_is_named(encoding, names):
    with pytest.raises(UserError, match=r"line 2: .* --encoding"):
        classes_from(*names, encoding=encoding)
    assert load(encoding=encoding).classes == sorted(names)
    with pytest.raises(UserError, match="may be garbled"):
        load(encoding="utf-8")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("names", [("正常", "異常"), ("é", "e"), ("°", "€"), ("¡", "a")])
def test_unicode_needs_no_option(encoding, names):
    assert classes_from(*names, encoding=encoding) == sorted(names)


def test_a_byte_order_mark_goes_before_the_encoding_of_other_tables():
    assert classes_from("é", "ü", encoding="utf-8-sig") == load(encoding="cp932").classes
    with pytest.raises(UserError, match="such as utf-8"):
        load(encoding="rot13")


def test_a_code_page_matters_only_in_cells_that_are_used():
    write("data/{a,b}.png", "folders/{正常,異常}/{a,b}.png")
    Path("data/labels.csv").write_bytes("file,label,備考\na,x,傷\nb,y,汚れ".encode("cp932"))
    Path("data/notes.txt").write_bytes("正常と異常".encode("cp932"))
    assert load().classes == ["x", "y"]
    rows = "file,label\n正常/a.png,正常\n異常/b.png,異常"
    Path("folders/labels.csv").write_bytes(rows.encode("cp932"))
    assert load("folders").classes == ["正常", "異常"]


@pytest.mark.parametrize("listed", [["cat/狗.png"], ["cat/狗.png", "dog/1.png"]])
def test_a_list_with_garbled_names_does_not_lose_its_images(listed):
    write("data/{cat,dog}/{1,2}.png", "data/cat/狗.png")
    Path("data/val.txt").write_bytes("\n".join(listed).encode("gbk"))
    with pytest.raises(UserError, match="--encoding"):
        load()
    assert sides(encoding="gbk")[1] == set(listed)
    table("file,label / cat/1.png,x / cat/2.png,y / cat/狗.png,x / dog/1.png,y")
    with pytest.raises(UserError, match="--encoding"):
        load(labels="labels.csv")


def test_classes_that_are_one_number_stay_apart_through_the_inventory(cli):
    write("data/{1,1.0,1.00,01,2.0}/{a,b,c}.png")
    cli.ok("inspect", "data", "--output", "all.csv")
    data = load(labels="all.csv")
    assert data.classes == ["01", "1", "1.0", "1.00", "2.0"]
    assert all(x.startswith(f"{name}/") for side in labelled(data) for x, name in side.items())


def test_label_studios_paths():
    write("data/{cat1,my dog,föhn}.png")
    names = ["8f3a91c2-cat1.png", "0b1c2d3e-my_dog.png", "a1b2c3d4-f%C3%B6hn.png"]
    rows = (f"1,{n},{'xy'[n % 2]},/data/upload/1/{name}" for n, name in enumerate(names))
    table(" / ".join(["annotator,annotation_id,choice,image", *rows]))
    found = labelled(load(label_column="choice"))[0]
    assert found == {"cat1.png": "x", "my dog.png": "y", "föhn.png": "x"}


@pytest.mark.parametrize("name", ["pets.zip", "pets.tar.gz", "pets.npz"])
@pytest.mark.parametrize("root", ["data", "data/{}"])
def test_an_archive_is_refused_with_a_command_that_unpacks_it(name, root):
    paths = write("{cat,dog}/1.png")
    Path("data").mkdir()
    is_tar = "tar" in name
    with (
        tarfile.open(f"data/{name}", "w:gz") if is_tar else zipfile.ZipFile(f"data/{name}", "w")
    ) as x:
        for path in paths:
            x.add(path) if is_tar else x.write(path)
    with pytest.raises(UserError, match=f"{name} is an archive") as raised:
        load(root.format(name))
    if "npz" not in name:
        _, *command = str(raised.value).splitlines()[-1].split()
        subprocess.run([sys.executable, *command], check=True, timeout=deadlines.SECONDS)
        assert counts(load("FOLDER")) == (["cat", "dog"], 2, 0)


@pytest.mark.parametrize("suffix", ["csv", "json"])
def test_an_unrelated_large_table_is_not_read(suffix):
    write(*(f"data/{'ab'[x % 2]}/{x}.png" for x in range(300)))
    rows = "".join(f'{x},"{x % 7}",1.5\n' for x in range(2000))
    Path(f"data/sales.{suffix}").write_text("id,label,price\n" + rows * 1000)
    load()
    tracemalloc.start()
    assert counts(load()) == (["a", "b"], 300, 0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < Path(f"data/sales.{suffix}").stat().st_size / 4


def test_names_stay_text_on_the_terminal_and_in_the_inventory(cli):
    write("data/{-1,=SUM(A1),\x1b]0;x\x07é}/{\x1b[2J,@a,-b,c d,007}.png")
    outcome = cli.ok("inspect", "data", "--output", "all.csv")
    text = Path("all.csv").read_text("utf-8-sig")
    assert "\x1b" not in outcome.out + outcome.err + text
    assert {x["label"] for x in csv.DictReader(io.StringIO(text))} == {"-1", "'=SUM(A1)", "␛]0;x␇é"}
    assert sides(labels="all.csv") == sides()
    assert list(map(as_cell, ["-1.5", "-1+2", "+x", " =1"])) == ["-1.5", "'-1+2", "'+x", "' =1"]


def test_a_data_frame_is_a_table():
    class Frame:
        index = type("Index", (), {"name": None})

        def __eq__(self, other):
            raise ValueError("The truth value of a DataFrame is ambiguous.")

        def to_csv(self, file, index):
            file.write("path,label,split,group\n1.png,a,train,\n2.png,b,train,\n3.png,b,val,7\n")

    write("data/{1,2,3}.png")
    assert sides(labels=Frame()) == [{"1.png", "2.png"}, {"3.png"}]


def test_processes_give_the_facts_and_pixels_that_threads_do(monkeypatch):
    monkeypatch.setattr(scanning, "usable_cores", lambda: 2)
    paths = [f"data/{seed}.jpg" for seed in range(40)]
    for seed, path in enumerate(paths):
        save(photo(seed), path)
    Path(paths[7]).write_bytes(b"none")
    results = []
    for many in (1000, 1):
        monkeypatch.setattr(scanning, "_MANY_FILES", many)
        monkeypatch.setenv("XDG_CACHE_HOME", str(Path(f"cache{many}").absolute()))
        images = FolderImages("data", paths, Preprocessing(8, 8))
        pixels = images.read(39, Preprocessing(8, 8))
        results.append((images.facts["thumbnail"].tobytes(), images.problems, pixels.tobytes()))
    assert results[0] == results[1]
    assert list(results[0][1]) == [paths[7]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gigabytes", "said"), [(3, "(16, 16, 3)"), (0.9, "too large for the memory")]
)
def test_a_huge_png_is_read_or_called_too_large(gigabytes, said):
    Image.fromarray(np.zeros((1, 1, 3), np.uint8)).resize((15_780, 15_780)).save(
        "x.png", compress_level=1
    )
    code = f"""
import resource
from ipu_train.data.images.decoding import Preprocessing, read_image
resource.setrlimit(resource.RLIMIT_AS, (int({gigabytes} * 2**30),) * 2)
try:
    print(read_image("x.png", Preprocessing(8, 8)).pixels.shape)
except Exception as error:
    print(error)
"""
    assert said in run_python(code)
