"""A run never continues on damaged state, or on changed inputs, without a word."""

import json
import shutil
from types import SimpleNamespace

import pytest
import tiny
from PIL import Image

import steadydet
from steadydet.run_folder import removal
from steadydet.training import loop

SETTINGS = {"steps": 4, "eval_every": 2, "schedule": {"name": "constant", "warmup_steps": 0}}
NEWEST, EARLIER = "checkpoints/step-00000004", "checkpoints/step-00000002"
DAMAGE = {
    "truncate": lambda file: file.write_bytes(file.read_bytes()[: file.stat().st_size // 2]),
    "zero": lambda file: file.write_bytes(bytes(file.stat().st_size)),
    "zero the end": lambda file: file.write_bytes(
        file.read_bytes()[: (size := file.stat().st_size) // 2].ljust(size, b"\0")
    ),
    "delete": lambda file: file.unlink(),
}


def train(data, run, **changes):
    return steadydet.train(**tiny.options(data, run, "ssdlite", **SETTINGS | changes))


def notes(run):
    return "\n".join(event["message"] for event in tiny.events(run, "note"))


def edit_record(run, change):
    index = run / "checkpoints" / "index.json"
    change(record := json.loads(index.read_text()))
    index.write_text(json.dumps(record))


@pytest.fixture(scope="module")
def saved(shapes, tmp_path_factory):
    """A run of four steps, and the weights that it has at step five."""
    folder = tmp_path_factory.mktemp("saved")
    train(shapes, folder / "run", report={"html": True})
    return folder / "run", train(shapes, folder / "unbroken", steps=5)["weights_sha256"]


@pytest.fixture
def run(saved, tmp_path):
    return shutil.copytree(saved[0], tmp_path / "run")


@pytest.mark.parametrize("damage", DAMAGE)
def test_whichever_file_is_damaged_the_run_resumes_soundly_or_names_it(
    damage, saved, shapes, tmp_path
):
    names = [file.relative_to(saved[0]) for file in saved[0].rglob("*") if file.is_file()]
    assert len(names) >= 11
    for number, name in enumerate(names):
        run = shutil.copytree(saved[0], tmp_path / str(number))
        DAMAGE[damage](run / name)
        if name.name == "index.json":
            with pytest.raises(steadydet.InputError, match=r"index\.json is (damaged|missing)"):
                train(shapes, run, steps=5)
            continue
        assert train(shapes, run, steps=5)["weights_sha256"] == saved[1], name
        went_back = name.parent.as_posix() == NEWEST
        assert tiny.events(run, "start")[-1]["step"] == (2 if went_back else 4)
        assert (f"{name} is " in notes(run)) >= went_back
        is_rescued = (run / "checkpoints/rescued-step-00000004/model.safetensors").exists()
        assert is_rescued == (went_back and name.stem == "training")


def test_with_no_sound_checkpoint_the_run_stops_and_removes_nothing(run, shapes):
    for checkpoint in (NEWEST, EARLIER):
        DAMAGE["zero the end"](run / checkpoint / "training.safetensors")
    with pytest.raises(
        steadydet.InputError, match=r"training.safetensors is damaged.*--weights .*04"
    ):
        train(shapes, run, steps=5)
    assert len(list(run.glob("checkpoints/*/*.safetensors"))) == 4


def test_damaged_weights_are_not_scored_loaded_or_trained_from(run, shapes, tmp_path):
    for checkpoint in (NEWEST, EARLIER):
        DAMAGE["zero the end"](run / checkpoint / "model.safetensors")
    for use in (
        steadydet.evaluate,
        steadydet.load,
        lambda it: train(shapes, tmp_path / "b", weights=str(it)),
    ):
        for model in (run, run / EARLIER, run / NEWEST / "model.safetensors"):
            with pytest.raises(steadydet.InputError, match=r"model\.safetensors is damaged"):
                use(model) if use is not steadydet.evaluate else use(model, shapes)


def test_a_damaged_best_checkpoint_gives_way(run, shapes):
    edit_record(run, lambda record: record["best"].update(step=2, score=1.0))
    DAMAGE["zero the end"](run / EARLIER / "model.safetensors")
    assert train(shapes, run)["best_step"] == 4 and "It was the best" in notes(run)
    steadydet.load(run)


def test_an_earlier_releases_run_resumes_and_its_weights_are_checked(run, saved, shapes, tmp_path):
    edit_record(
        run, lambda record: [record.pop(key) for key in ("checksums", "previous", "image_digests")]
    )
    damaged = shutil.copytree(run, tmp_path / "damaged")
    assert train(shapes, run, steps=5)["weights_sha256"] == saved[1]
    DAMAGE["zero the end"](damaged / NEWEST / "model.safetensors")
    with pytest.raises(steadydet.InputError, match=r"is damaged.*--weights .*02"):
        train(shapes, damaged, steps=5)


def test_a_setting_newer_than_the_run_cannot_change(run, shapes):
    edit_record(
        run, lambda record: [record[part].pop("augment.grey") for part in ("requested", "resolved")]
    )
    with pytest.raises(steadydet.InputError, match=r"augment.grey: 0.0 -> 0.5"):
        train(shapes, run, steps=5, augment={"grey": 0.5})
    assert train(shapes, run, steps=5)["steps"] == 5


def test_copied_images_pass_and_replaced_ones_are_reported_once(run, shapes, tmp_path):
    data = shutil.copytree(shapes, tmp_path / "data", copy_function=shutil.copy)
    train(data, run, steps=5)
    assert "have changed" not in notes(run)
    Image.new("RGB", (80, 80)).save(data / "train" / "0003.jpg")
    for steps in (6, 7):
        train(data, run, steps=steps)
        assert notes(run).count("have changed since step") == 1


def test_an_image_resized_during_a_run_is_named_and_not_learned_from(shapes, tmp_path, monkeypatch):
    data, begin = shutil.copytree(shapes, tmp_path / "data"), loop.Training._begin

    def resize_and_begin(training):
        for split in ("train", "valid"):
            Image.new("RGB", (40, 40)).save(data / split / "0003.jpg")
        begin(training)

    monkeypatch.setattr(loop.Training, "_begin", resize_and_begin)
    assert train(data, tmp_path / "run")["unreadable_images"] == 2
    for event in tiny.events(tmp_path / "run", "unreadable_image"):
        assert (
            "0003.jpg" in event["message"] and "from 80 x 80 pixels to 40 x 40" in event["message"]
        )


@pytest.mark.parametrize(("system", "is_emptied"), [("fuse.drive", True), ("ext4", False)])
def test_pruned_checkpoints_take_no_room_in_google_drives_bin(
    system, is_emptied, run, shapes, tmp_path, monkeypatch
):
    mount = SimpleNamespace(mountpoint=str(tmp_path.resolve()), fstype=system)
    monkeypatch.setattr(
        removal, "psutil", SimpleNamespace(LINUX=True, disk_partitions=lambda all: [mount])
    )
    monkeypatch.setattr(
        removal,
        "shutil",
        SimpleNamespace(rmtree=lambda path, **_: path.rename(tmp_path / path.name)),
    )
    train(shapes, run, steps=5, checkpoint={"keep": 1})
    binned = [file.stat().st_size for file in tmp_path.glob("step-*/*")]
    assert len(binned) >= 2 and (sum(binned) == 0) == is_emptied
