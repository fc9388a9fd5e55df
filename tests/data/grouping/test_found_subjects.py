"""Subjects that nothing declares are found by their likeness, under default settings."""

import functools
import itertools
import random
import string

import numpy as np
import pytest
from PIL import Image

from ipu_train import UserError
from ipu_train.data.holdout import hold_out
from tests.folders import load, save, table
from tests.subjects import (
    assert_held_out_whole,
    owners_by_side,
    pan,
    split,
    views,
    write_cameras,
    write_subjects,
)


def label(subject):
    return "ab"[subject % 2]


def scrambled(*numbers):
    return f"{random.Random(str(numbers)).getrandbits(48):012x}"


NAMES = {
    "person": lambda s, v: f"person{s}_{['virus', 'bacteria'][s % 3 % 2]}_{31 * s + v}.jpeg",
    "slide": lambda s, v: f"slide{s:02}_x{64 * (v % 2)}_y{64 * (v // 2)}.png",
    "BreakHis": lambda s, v: (
        f"SOB_B_A-14-{20137 + 7 * s}{'AB' * (s % 3)}-{[40, 100][v % 2]}-00{v}.png"
    ),
    "a glued view": lambda s, v: f"{v + 1}{s:03}.png",
    "running numbers": lambda s, v: f"IMG_{4 * s + v:04}.jpg",
    "hashes": lambda s, v: f"{scrambled(s, v)}-{scrambled(s)}.png",
}


@pytest.mark.parametrize("naming", NAMES)
def test_a_subject_that_is_only_in_the_files_names(naming):
    owners = write_subjects(lambda s, v: f"{label(s)}/{NAMES[naming](s, v)}")
    assert_held_out_whole(split(), owners)


@pytest.mark.parametrize("form", ["video{0:02}_frame_{1:05}.jpg", "{2:06}.jpg"])
@pytest.mark.parametrize("clips", [6, 24])
def test_the_frames_of_slow_pans(form, clips):
    count = 144 // clips
    owners = write_subjects(
        lambda s, v: f"{label(s)}/{form.format(s, 5 * v, count * s + v)}", clips, count, pan
    )
    assert_held_out_whole(split(), owners)


def test_bursts_that_only_their_exif_times_tell():
    owners = {}
    for subject in range(24):
        for number, image in enumerate(views(subject, 4)):
            exif = Image.Exif()
            exif[0x8769] = {0x9003: f"2024:05:01 10:{subject:02}:0{number}"}
            exif[0x0132] = "2025:01:01 00:00:00"
            path = f"{label(subject)}/{scrambled(subject, number)}.jpg"
            save(image, f"data/{path}", exif=exif)
            owners[path] = subject
    examples = split()
    assert "the order of their EXIF times" in examples.provenance.notes[-1]
    assert_held_out_whole(examples, owners)


def test_both_eyes_stay_on_one_side_whatever_their_labels():
    owners = write_subjects(lambda s, v: f"{10 + 3 * s}_{['left', 'right'][v]}.png", 40, 2)
    rows = (
        f"{path[:-4]},{(s + (s % 5 == 0) * ('left' in path)) % 2}" for path, s in owners.items()
    )
    table(" / ".join(["image,level", *rows]))
    assert_held_out_whole(split(), owners)


@pytest.mark.parametrize(
    "forms",
    [
        ("img{}", "rotated_img{}", "aug_0_img{}"),
        ("img{}", "img{}_aug_1", "img{} - Copy (2)", "flipped_img{}"),
        ("{}", "{}_hflip", "{}_crop_7"),
    ],
)
def test_altered_copies_that_no_thumbnail_shows(forms):
    owners = write_subjects(lambda s, v: f"{label(s)}/{forms[v].format(s)}.png", 30, len(forms))
    assert_held_out_whole(split(), owners)


@pytest.mark.parametrize("title", ["house", "owner", "Beet"])
def test_a_column_of_any_name(title):
    owners = write_subjects(lambda s, v: f"{scrambled(s, v)}.png")
    rows = (f"{path},{label(s)},n{s},{len(path) * s % 3}" for path, s in owners.items())
    table(" / ".join([f"file,label,{title},weather", *rows]))
    examples = split()
    assert_held_out_whole(examples, owners)
    (note,) = examples.provenance.notes
    assert note.startswith(f"Grouped by column {title}: 96 images in 24 groups")


@pytest.mark.parametrize("title", ["plant_id", "plant"])
def test_a_subject_that_a_given_split_cuts_leaves_training(title):
    owners = write_subjects(lambda s, v: f"{scrambled(s, v)}.png")
    sides = ["val" if s < 4 or n in (16, 20) else "train" for n, s in enumerate(owners.values())]
    rows = (f"{path},{label(s)},{s},{side}" for (path, s), side in zip(owners.items(), sides))
    table(" / ".join([f"file,label,{title},split", *rows]))
    trained, scored = owners_by_side(split(), owners)
    assert (set(trained), len(scored)) == (set(range(6, 24)), 18)


@pytest.mark.parametrize("form", ["P{0}/{1}.png", "P{0}_{1}.png", "{2:04}.png"])
def test_a_given_split_through_every_subject_is_refused(form):
    def path_of(s, v):
        return f"{'val' if v == 1 else 'train'}/{label(s)}/{form.format(s, v, 4 * s + v)}"

    owners = write_subjects(path_of)
    with pytest.raises(UserError, match=r"both sides .* --split-column none.* --group-column none"):
        split()
    assert_held_out_whole(split(split_column="none"), owners)
    assert len(split(group_column="none").train) == 72


def test_subjects_that_each_split_numbers_anew_are_not_taken_for_the_same():
    write_subjects(lambda s, v: f"train/{label(s)}/p{s}_{v}.png")
    write_subjects(lambda s, v: f"val/{label(s)}/p{s}_{v}.png", first_seed=100)
    examples = split()
    assert (len(examples.train), len(set(examples.train.groups))) == (96, 24)


@pytest.mark.parametrize("noise", [1, 25], ids=["near copies", "noisy"])
@pytest.mark.parametrize("cameras", [2, 3])
@pytest.mark.parametrize("form", ["{1}/{1} cam{0}/{2}.png", "{1}/cam{0}_{2}.png", "{1}/{3:03}.png"])
def test_a_few_fixed_cameras_are_on_both_sides_in_every_class(form, cameras, noise):
    owners = write_cameras(lambda c, y, n: form.format(c, y, n, 20 * c + n), cameras, noise=noise)
    trained, scored = owners_by_side(split(), owners)
    assert set(trained) == set(scored) == set(owners.values())
    assert len(scored) == 4 * 2 * cameras
    # Under running numbers, noisy views are held out in runs, which need not stop at a camera.
    if "cam" in form or noise == 1:
        assert {scored.count(x) for x in owners.values()} == {4}


@pytest.mark.parametrize("noise", [1, 25], ids=["near copies", "noisy"])
@pytest.mark.parametrize("title", ["camera_id", "note"])
def test_two_cameras_that_a_table_and_the_folders_name(title, noise):
    owners = write_cameras(lambda c, y, n: f"cam{c}/{scrambled(y, n)}.png", noise=noise)
    table(" / ".join([f"file,{title},label", *(f"{x},{c},{y}" for x, (c, y) in owners.items())]))
    _, scored = owners_by_side(split(labels="labels.csv"), owners)
    assert [scored.count(x) for x in set(owners.values())] == [4] * 4


def test_many_fixed_cameras_are_held_out_in_all_classes_at_once():
    owners = write_cameras(lambda *cell: f"{cell[1]}/{scrambled(*cell)}.png", 6, 10, noise=1)
    assert_held_out_whole(split(), {path: camera for path, (camera, _) in owners.items()})


def test_patients_are_groups_within_cameras_that_are_strata():
    def tinted(seed, count):
        tint = np.uint8([[0, 0, 60], [60, 0, 0]][seed // 2 % 2])
        return [Image.fromarray(np.asarray(x) // 2 + 2 * tint) for x in views(seed, count)]

    owners = write_subjects(lambda s, v: f"{label(s)}/c{s // 2 % 2}_p{s}_{v}.png", 40, cut=tinted)
    examples = split()
    assert_held_out_whole(examples, owners)
    scored = set(owners_by_side(examples, owners)[1])
    assert sorted(s % 4 for s in scored) == [0, 0, 1, 1, 2, 2, 3, 3]


def exposures(seed, count, cut):
    """Each is darker than the one before, by the same factors for every subject."""
    images = enumerate(cut(seed, count))
    return [Image.fromarray(np.uint8(np.asarray(x) * 0.9**number)) for number, x in images]


def one_view(seed, count):
    return views(seed, 1) * count


@pytest.mark.parametrize("cut", [one_view, views], ids=["near copies", "other views"])
def test_the_exposures_of_each_part_are_no_subjects(cut):
    def path_of(s, v):
        return f"{label(s)}/exp{v}_num_{100 * s + 7 * v}.png"

    owners = write_subjects(path_of, 40, 6, functools.partial(exposures, cut=cut))
    assert_held_out_whole(split(), owners)


def test_a_given_split_loses_only_the_parts_that_it_cuts_and_no_whole_exposure():
    def path_of(s, v):
        side = "val" if 6 * s + v >= 6 * 28 + 3 else "train"
        return f"{side}/{label(s)}/exp{v}_num_{100 * s + 7 * v}.png"

    owners = write_subjects(path_of, 40, 6, functools.partial(exposures, cut=one_view))
    trained, _ = owners_by_side(split(), owners)
    assert sorted(trained) == sorted(6 * list(range(28)))


def test_a_few_people_who_each_show_every_class_are_held_out_whole():
    def path_of(s, v):
        return f"{'ab'[v % 2]}/person{s}_{v}.png"

    owners = write_subjects(path_of, 6, 20)
    assert_held_out_whole(split(), owners)


def test_evidence_goes_before_a_header_that_only_suggests_a_subject():
    owners = write_subjects(lambda s, v: f"{scrambled(s, v)}.png")
    rows = (f"{path},{label(s)},{n % 7},n{s}" for n, (path, s) in enumerate(owners.items()))
    table(" / ".join(["file,label,operator_id,tree", *rows]))
    assert_held_out_whole(split(), owners)


def test_a_subject_that_cannot_be_joined_with_a_named_one_is_refused_until_one_is_chosen():
    owners = write_subjects(lambda s, v: f"p{s}_{v}.png")
    rows = (f"{path},{label(s)},{n % 7}" for n, (path, s) in enumerate(owners.items()))
    table(" / ".join(["file,label,session", *rows]))
    with pytest.raises(UserError, match=r"two ways.* column session.* their names.*group-pattern"):
        split()
    assert_held_out_whole(split(group_pattern=r"p(\d+)_"), owners)
    assert not len(hold_out(load(), 0).validation)


def test_named_subjects_that_copies_chain_together_are_refused():
    # Half of each subject's images are the next one's too.
    write_subjects(
        lambda s, v: f"{label(s)}/p{s}_{v}.png", cut=lambda s, _: views(s, 2) + views(s + 2, 2)
    )
    with pytest.raises(UserError, match=r"exact copies.* Remove the copies"):
        split(group_pattern=r"p(\d+)_")


@pytest.mark.parametrize("small", [6, 30])
def test_one_huge_subject_leaves_the_small_ones_whole(small):
    owners = write_subjects(lambda s, v: f"{label(s)}/slide{s}_{v}.png", 2 * small)
    huge = write_subjects(lambda s, v: f"a/slide99_{v}.png", 1, 200, first_seed=99)
    trained, scored = owners_by_side(split(), {**owners, **dict.fromkeys(huge, 99)})
    assert (set(trained) & set(scored), trained.count(99)) == (set(), 200)


@pytest.mark.parametrize("odd", [0, 3])
def test_two_subjects_a_class_are_held_out_whole_also_with_some_odd_labels(odd):
    owners = write_subjects(lambda s, v: f"{label(s + (v < odd))}/slide{s}_{v}.png", 4, 40)
    trained, scored = owners_by_side(split(), owners)
    assert (len(set(trained)), len(set(scored))) == (2, 2)


@pytest.mark.parametrize(("subjects", "count"), [(24, 10), (12, 30)])
@pytest.mark.parametrize("seed", range(3))
def test_bursts_that_a_script_has_split_at_random_are_refused(seed, subjects, count):
    draw = random.Random(seed)

    def path_of(subject, view):
        side = "val" if draw.random() < 0.3 else "train"
        return f"{side}/{label(subject)}/{count * subject + view:04}.png"

    write_subjects(path_of, subjects, count)
    with pytest.raises(UserError, match=r"both sides .* order of their names"):
        split()


@pytest.mark.parametrize(("subjects", "count"), [(60, 6), (20, 30)])
@pytest.mark.parametrize("pattern", ["every other", "the later half"])
@pytest.mark.parametrize("seed", range(2))
def test_the_few_bursts_that_a_given_split_cuts_leave_training(seed, pattern, subjects, count):
    def path_of(subject, view):
        is_moved = view % 2 if pattern == "every other" else 2 * view >= count
        is_scored = subject % 10 >= 8 or (subject % 10 < 2 and is_moved)
        return f"{'val' if is_scored else 'train'}/{label(subject)}/{count * subject + view:04}.png"

    owners = write_subjects(path_of, subjects, count, first_seed=100 * seed)
    trained, scored = owners_by_side(split(), owners)
    assert len(scored) == 0.3 * len(owners)
    leaked = sum(x in scored for x in trained)
    assert leaked <= 0.1 * 0.1 * len(owners)  # A tenth of those that would.
    assert len(trained) - leaked >= 0.9 * 0.6 * len(owners)


def test_a_tiny_class_beside_cut_bursts_keeps_its_unrelated_images():
    write_subjects(
        lambda s, v: f"{'val' if s < 8 and v % 2 else 'train'}/{label(s)}/{6 * s + v:04}.png", 40, 6
    )
    sides = ["train", "val", "train"]
    write_subjects(lambda s, _: f"{sides[s]}/rare/{900 + s:04}.png", 3, 1, first_seed=50)
    examples = split()
    assert "bursts that the given split cuts" in " ".join(examples.provenance.notes)
    assert examples.train.counts[-1] == 2


def test_a_blank_frame_in_every_clip_does_not_chain_the_clips():
    owners = write_subjects(lambda s, v: f"{label(s)}/clip{s}_{v}.png")
    for subject in range(24):
        save(Image.new("RGB", (32, 32)), f"data/{label(subject)}/clip{subject}_9.png")
        owners[f"{label(subject)}/clip{subject}_9.png"] = "blank"
    assert_held_out_whole(split(), owners)


def test_images_that_are_named_in_another_way_are_not_one_subject():
    owners = write_subjects(lambda s, v: f"a/person{s}_virus_{v}.png", 12)
    others = write_subjects(lambda s, v: f"b/NORMAL2-IM-{s}.png", 48, 1, first_seed=100)
    assert_held_out_whole(split(), {**owners, **{path: path for path in others}})


def test_a_class_of_one_subject_is_not_cut_and_has_no_score():
    write_subjects(lambda s, v: f"a/clip{s}_{v}.png", 12)
    write_subjects(lambda s, v: f"b/clip99_{v}.png", 1, 40, first_seed=99)
    examples = split()
    assert set(examples.validation.labels) == {0}
    assert "1 class has no score" in examples.provenance.warnings[0]


def test_a_pattern_names_the_subjects_without_a_test(cli):
    owners = write_subjects(lambda s, v: f"{label(s // 4)}/x{s // 4}y{s % 4}.png", 96, 1)
    owners = {path: subject // 4 for path, subject in owners.items()}
    assert not split().provenance.notes
    assert_held_out_whole(split(group_pattern=r"^./x(\d+)"), owners)
    said = cli.ok("inspect", "data", "--group-pattern", r"x(\d+)").out
    assert r"Grouped by the pattern x(\d+): 96 images in 24 groups" in said
    cli("inspect", "data", "--group-pattern", "z(.)").refused("in no image's path", "a/x0y0.png")
    cli("inspect", "data", "--group-pattern", r"x\d+").refused("parentheses")
    cli("inspect", "data", "--group-pattern", "(x").refused("regular expression")


def test_inspect_says_what_was_taken_for_a_subject_and_why(cli):
    write_subjects(lambda s, v: f"{label(s)}/person{s}_{v}.png")
    (line,) = (x for x in cli.ok("inspect", "data").out.splitlines() if x.startswith("Grouped"))
    assert 'the start of their names (as in "person0"): 96 images in 24 groups' in line
    assert "such as data/a/person0_0.png" in line
    assert "where chance gives 6." in line
    whole = cli.ok("inspect", "data", "--group-pattern", "(.)/").out
    assert "Warning: There are no validation images in data, since each class needs" in whole
    assert "Grouped" not in cli.ok("inspect", "data", "--group-column", "none").out


def invented_naming(draw):
    """A function from a subject, a view and a label to a path, and whether a table labels it."""

    def word():
        return "".join(draw.choices(string.ascii_letters, k=draw.randint(1, 5)))

    ids = draw.sample(range(10**4), 100)
    words = [f"{word()}{string.ascii_lowercase[n % 26]}{'xyzw'[n // 26]}" for n in range(100)]
    prefix, constant, kinds = word(), word(), [word() + x for x in "qjv"]
    subject = draw.choice(
        [
            lambda s, v: f"{prefix}{ids[s]}",
            lambda s, v: f"{ids[s]:06}",
            lambda s, v: f"{ids[s]}{prefix}{v}",
            lambda s, v: words[s],
            lambda s, v: scrambled(ids[s]),
            lambda s, v: f"{8 * s + v:05}",
        ]
    )
    others = [
        lambda s, v: constant,
        lambda s, v: kinds[v % 3],
        lambda s, v: f"2024{s % 3 + 1:02}01",
        lambda s, v: str(random.Random(8 * s + v).randrange(50)),
    ]
    fields = [subject, lambda s, v: f"{constant}{v}", *draw.sample(others, draw.randint(0, 3))]
    draw.shuffle(fields)
    joints = draw.choices("_-. ", k=len(fields) - 1)
    joints[draw.randrange(len(joints))] = draw.choice("_-")
    return lambda s, v: "".join(x(s, v) + y for x, y in zip(fields, [*joints, ".png"]))


@pytest.mark.parametrize("seed", range(25))
def test_no_subject_is_on_both_sides_under_an_invented_naming(seed):
    draw = random.Random(seed)
    name_of, classes = invented_naming(draw), draw.randint(2, 3)
    labels = draw.sample("abc"[:classes] * 14, 14 * classes)
    count = draw.randint(2, 5)
    owners = write_subjects(
        lambda s, v: f"{labels[s]}/{name_of(s, v)}", len(labels), count, first_seed=100 * seed
    )
    assert_held_out_whole(split(), owners)


@pytest.mark.parametrize("seed", range(15))
def test_independent_images_get_no_groups_and_each_class_its_share(seed):
    draw = random.Random(seed)
    name_of = invented_naming(draw)
    cells = list(itertools.product(range(30), range(4)))
    write_subjects(
        lambda n, _: f"{'abc'[cells[n][0] % 3]}/{name_of(*cells[n])}", 120, 1, first_seed=200 * seed
    )
    examples = split()
    assert (len(set(examples.groups)), examples.provenance.notes) == (120, [])
    assert np.bincount(examples.validation.labels).tolist() == [8, 8, 8]
