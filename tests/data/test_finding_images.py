import random

import pytest
from coco_files import coco, image, picture, split, write
from notes import Notes

from steadydet import InputError
from steadydet.data.finding.choice import find_layout
from steadydet.data.finding.run_data import open_for_training
from steadydet.data.options import DataOptions


@pytest.fixture
def root(tmp_path):
    return tmp_path / "home" / "my [set] é"


def make(root, file, folder, prefix="", names=("1.png", "2.png")):
    for name in names if folder is not None else ():
        picture(root / folder / name)
    return write(root / file, coco([], [image(n, prefix + name) for n, name in enumerate(names)]))


def training(data, val=None, share=0.1, **options):
    said = Notes()
    return *open_for_training(data, val, share, DataOptions(**options, reporter=said)), said


@pytest.mark.parametrize(
    ("file", "folder", "val"),
    [
        ("{}/_annotations.coco.json", "{}", "valid"),
        ("annotations/instances_{}2017.json", "{}2017", "val"),
        ("annotations/instances_{}.json", "images/{}", "Validation"),
        ("{}/annotations/instances_default.json", "{}/images", "val"),
        ("{}/result.json", "{}/images", "val"),
        ("{}/annotations.json", "{}/JPEGImages", "val"),
        ("{}.json", "{}", "val"),
    ],
)
def test_each_split_gets_its_own_images(root, file, folder, val):
    for name in ("train", val, "test"):
        make(root, file.format(name), folder.format(name))
    train, validation, _ = training(root)
    assert train.path(1) == root / folder.format("train") / "2.png"
    assert validation.path(1) == root / folder.format(val) / "2.png"
    assert find_layout(root).scoring_file() == root / file.format(val)


def test_other_json_files_are_passed_over(root):
    source = make(root, "annotations/instances_val.json", None)
    make(root, "annotations/captions_val.json", None)
    make(root, "annotations/._instances_val.json", None)
    write(root / "val_results.json", [])
    write(root / "val_notes.json", {"a": 1})
    assert find_layout(root).scoring_file() == source


def test_a_pattern_finds_files(tmp_path):
    files = [make(tmp_path, f"{name}.json", None) for name in ("train", "val")]
    layout = find_layout(tmp_path / "*.json")
    assert [layout.training_file(), layout.scoring_file()] == files


def test_layout_errors(root):
    for path in (root, root.with_name("x" * 300)):
        with pytest.raises(InputError, match="Check the path"):
            find_layout(path)
    root.mkdir(parents=True)
    with pytest.raises(InputError, match="no labels are here"):
        find_layout(root)
    make(root, "a.json", None)
    make(root, "b.json", None)
    with pytest.raises(InputError, match=r"several.*a\.json.*b\.json.*Name the file"):
        find_layout(root).training_file()


@pytest.mark.parametrize(
    "prefix",
    [
        "images\\",
        "/data/upload/3/",
        "C:\\Users\\me\\images\\",
        "../../label-studio/media/",
        "https://example.invalid/media/",
        "/data/local-files/?d=photos%2F",
        "/data/local-files/?d=",
    ],
)
def test_paths_from_another_machine(root, prefix):
    found, _ = split(make(root, "result.json", "images", prefix))
    assert found.path(0) == root / "images" / "1.png"


def test_an_address_is_unquoted_and_loses_its_query(root):
    picture(root / "a b.png")
    found, said = split(make(root, "a.json", None, "s3://bucket/", ["a%20b.png?signature=x/y"]))
    assert found.path(0) == root / "a b.png"
    assert str(root / "a b.png") in said[0]


@pytest.mark.parametrize("prefix", ["/", "/no/such/", "Q:\\"])
def test_the_folders_that_tell_images_apart_are_kept(root, prefix):
    picture(root / "1.png")
    found, _ = split(make(root, "a.json", "", prefix, ["a/1.png", "b/1.png"]))
    assert [found.path(0), found.path(1)] == [root / "a/1.png", root / "b/1.png"]


def test_two_images_are_never_folded_into_one_file(root):
    picture(root / "1.png")
    with pytest.raises(InputError, match=r"images\[1\]: a/1.png and b/1.png would both.*--remap"):
        split(make(root, "a.json", None, "", ["a/1.png", "b/1.png"]))


def test_the_images_option_beats_a_path_that_exists(root, tmp_path):
    source = make(root, "a.json", "old", f"{root / 'old'}/")
    assert split(source)[0].path(0) == root / "old" / "1.png"
    make(tmp_path, "unused.json", "new")
    assert split(source, images=tmp_path / "new")[0].path(0) == tmp_path / "new" / "1.png"
    with pytest.raises(InputError, match=r"--images .*no such folder"):
        split(source, images=tmp_path / "absent")


def test_the_images_option_may_hold_a_folder_for_each_split(root, tmp_path):
    for name in ("train", "val"):
        make(root, f"{name}.json", tmp_path / "disk" / name)
    train, validation, said = training(root, images=tmp_path / "disk")
    assert (train.path(0).parent.name, validation.path(0).parent.name, said) == ("train", "val", [])


def test_remap_replaces_whole_folders(root, tmp_path):
    files = [picture(tmp_path / name / "1.png") for name in ("x", "y")]
    source = make(root, "a.json", None, "Q:\\", ["set\\1.png", "set2\\1.png"])
    found, said = split(source, remap=[f"Q:\\set={tmp_path / 'x'}", f"Q:/set2/={tmp_path / 'y'}"])
    assert ([found.path(0), found.path(1)], said) == (files, [])


def test_remap_is_obeyed_or_remarked_on(root):
    source = make(root, "a.json", "images", "/old/")
    with pytest.raises(InputError, match=r"missing; it is not at .*typo"):
        split(source, remap=[f"/old={root / 'typo'}"])
    assert "--remap changes none" in split(source, remap=["/other=/new"])[1][-1]
    with pytest.raises(InputError, match="OLD=NEW"):
        split(source, remap=["/old"])


@pytest.mark.parametrize("train_folder", ["", "images"])
@pytest.mark.parametrize("val_folder", ["val", "valid", "images/val"])
def test_a_folder_named_for_the_split_wins(root, train_folder, val_folder):
    make(root, "train.json", train_folder)
    make(root, "val.json", val_folder)
    train, validation, _ = training(root)
    assert train.path(0) == root / train_folder / "1.png"
    assert validation.path(0) == root / val_folder / "1.png"


@pytest.mark.parametrize("prefix", ["", "val/", "/stale/"])
def test_a_missing_image_is_not_made_up_from_the_training_folder(root, prefix):
    make(root, "train.json", "images")
    source = make(root, "val.json", "val", prefix)
    (root / "val" / "2.png").unlink()
    with pytest.raises(InputError, match=r"val\.json, images\[1\]: .*1 of 2 missing.*Put the file"):
        split(source)


def test_a_split_without_images_does_not_borrow_its_siblings(root):
    make(root, "train/_annotations.coco.json", "train")
    make(root, "valid/_annotations.coco.json", None)
    with pytest.raises(InputError, match=r"2 of 2 missing.*--images DIR"):
        training(root)


def test_a_guess_outside_the_labels_folder_is_announced(root):
    _, (line,) = split(make(root, "valid/_annotations.coco.json", "images"))
    assert f"1.png is read from {root / 'images' / '1.png'}" in line


def test_images_shared_with_training_are_announced(root):
    make(root, "train/_annotations.coco.json", "train")
    make(root, "valid/_annotations.coco.json", "valid")
    assert training(root)[2] == []
    said = training(root, images=root / "train")[2][-1]
    assert "2 of its 2 images are read from training's own" in said
    assert "both the training and the validation set" in training(root, val=root / "train")[2][-1]


def test_an_entry_without_a_name(root):
    with pytest.raises(InputError, match=r'images\[0\] has no "file_name"'):
        split(write(root / "a.json", coco(images=[{"id": 1}])))


def names_of(part):
    return {part.store.image_name(row) for row in part.images}


def test_the_held_out_images_depend_on_names_alone(root):
    names = [f"{number}.png" for number in range(20)]
    for seed in range(2):
        random.Random(seed).shuffle(names)
        train, validation, said = training(make(root, "a.json", "", names=names))
        assert names_of(validation) == {"6.png", "0.png"}  # The lowest SHA-256.
        assert names_of(train) == set(names) - names_of(validation)
        assert "2 of 20 images are held out" in said[0]


def test_copies_of_one_photograph_stay_together(root):
    names = [f"{photo}.rf.{copy}.png" for photo in "ab" for copy in range(3)]
    source = make(root, "a.json", "", names=names)
    for share in (0.1, 0.9):
        parts = training(source, share=share)[:2]
        assert sorted(sorted(names_of(part)) for part in parts) == [names[:3], names[3:]]


def test_one_image_cannot_be_split(root):
    source = make(root, "a.json", "", names=["1.png"])
    with pytest.raises(InputError, match="--val-split 0"):
        training(source)
    _, validation, said = training(source, share=0)
    assert validation is None and "not evaluated" in said[0]


def test_real_layouts(real_data):
    train, validation, said = training(real_data("roboflow_seg"))
    assert (len(train), len(validation), validation.path(0).parent.name) == (48, 108, "valid")
    assert said == []
    train, validation, _ = training(real_data("coco_val2017"))
    assert (len(train), len(validation), train.path(0).parent.name) == (185, 21, "images")
