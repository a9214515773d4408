import contextlib
import math
import random
import re

import pytest
from pipelines import FINE_TUNES, RCNN, SSD, pipeline

import steadydet
from steadydet import InputError
from steadydet.config import paths
from steadydet.config.dotted import flatten
from steadydet.config.schema import ScheduleConfig
from steadydet.training.schedule import rate_factor

STATUSES = {"kept", "translated", "substituted", "not-needed", "unsupported"}


def translated(file, **options):
    result = steadydet.translate(file, **options)
    statuses = {field["path"]: field["status"] for field in result["fields"]}
    return dict(flatten(result["config"])), statuses, result


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def test_as_written_builds_the_configs_own_model(tmp_path):
    config, statuses, _ = translated(pipeline(tmp_path, training=FINE_TUNES), as_written=True)
    expected = {"model": "mask-rcnn-r50-atrous", "weights": "imagenet", "size": [64, 96]}
    expected |= {"rcnn.anchor_size": 256, "rcnn.anchor_scales": [0.25, 0.5], "rcnn.rois": 4}
    expected |= {"rcnn.anchor_ratios": [1, 0.5], "rcnn.mask_size": 33, "rcnn.mask_channels": 32}
    expected |= {"rcnn.rpn_box_weight": 2, "rcnn.nms_iou": 0.6, "max_dets": 10, "batch": 2}
    expected |= {"optimizer.name": "sgd", "optimizer.lr": 0.003, "optimizer.weight_decay": 4e-5}
    assert {key: config[key] for key in expected} == expected
    predictor = "model.faster_rcnn.second_stage_box_predictor.mask_rcnn_box_predictor"
    assert statuses[f"{predictor}.use_dropout"] == "unsupported"
    assert statuses["train_config.fine_tune_checkpoint"] == "substituted"


@pytest.mark.parametrize(("model", "name"), [(RCNN, "mask-rcnn-r50"), (SSD, "retinanet-r50")])
def test_a_detection_checkpoint_gets_the_nearest_coco_model_and_its_recipe(tmp_path, model, name):
    config, statuses, _ = translated(pipeline(tmp_path, model, training=FINE_TUNES))
    assert (config["model"], config["weights"], config["optimizer.lr"]) == (name, "coco", None)
    assert config["rcnn.anchor_scales"] is config["one_stage.anchor_size"] is None
    specific = [
        s for path, s in statuses.items() if re.search("anchor|loss_w|_rate$|\\.type", path)
    ]
    assert len(specific) > 3 and set(specific) == {"substituted"}


def test_with_no_detection_checkpoint_the_config_is_built_as_written(tmp_path):
    config, _, _ = translated(pipeline(tmp_path, SSD))
    assert (config["model"], config["resize"]) == ("retinanet-mobilenetv2-lite", "stretch-tall")
    keys = ("levels", "anchor_size", "channels", "head_convs")
    assert [config[f"one_stage.{key}"] for key in keys] == [[3, 6], 24, 32, 2]


def test_options_win_and_another_model_brings_its_own_recipe(tmp_path):
    config, statuses, _ = translated(pipeline(tmp_path), model="fcos-r18", batch=8, epochs=3)
    assert (config["weights"], config["batch"], config["steps"]) == ("imagenet", 8, None)
    assert (config["one_stage.nms_iou"], config["rcnn.rois"]) == (0.6, None)
    assert statuses["train_config.batch_size"] == "not-needed"


def exponential(t, rate=0.004, burnin=0, flat=0.0, staircase=True, least=0.0):
    turns = (t - burnin) / 30
    decayed = rate * 0.5 ** (math.floor(turns) if staircase else turns)
    return max((flat or rate) if t < burnin else decayed, least)


def cosine(t, base=0.04, total=150, start=0.01, warmup=20, hold=0):
    if t < warmup + hold:
        return min(start + (base - start) * t / warmup, base)
    return (
        base
        / 2
        * (1 + math.cos(math.pi * (t - warmup - hold) / (total - warmup - hold)))
        * (t <= total)
    )


DECAY = "exponential_decay_learning_rate { initial_learning_rate: 0.004 decay_steps: 30"
DECAY += " decay_factor: 0.5"
COSINE = "cosine_decay_learning_rate { learning_rate_base: .04 total_steps: 150 warmup_steps: 20"
COSINE += " warmup_learning_rate: 1e-2"
MANUAL = "manual_step_learning_rate { initial_learning_rate: 0.001"
DROPS = "schedule { step: 40 learning_rate: 0.01 } schedule { step: 90 learning_rate: 1e-4 }"


@pytest.mark.parametrize(
    ("text", "formula"),
    [
        ("constant_learning_rate {", lambda t: 0.002),
        (DECAY, exponential),
        (f"{DECAY} staircase: false", lambda t: exponential(t, staircase=False)),
        (f"{DECAY} burnin_steps: 25", lambda t: exponential(t, burnin=25)),
        (
            f"{DECAY} burnin_steps: 25 burnin_learning_rate: 1e-4 min_learning_rate: 3e-4",
            lambda t: exponential(t, burnin=25, flat=1e-4, least=3e-4),
        ),
        (COSINE, cosine),
        (f"{COSINE} hold_base_rate_steps: 30", lambda t: cosine(t, hold=30)),
        (MANUAL, lambda t: 0.001),
        (f"{MANUAL} {DROPS}", lambda t: 0.001 if t < 40 else 0.01 if t < 90 else 1e-4),
        (
            f"{MANUAL} {DROPS} warmup: true",
            lambda t: 0.001 + 0.009 * t / 40 if t < 40 else 0.01 if t < 90 else 1e-4,
        ),
        (
            f"{MANUAL} schedule {{ step: 0 learning_rate: 0.02 }} {DROPS}",
            lambda t: 0.02 if t < 40 else 0.01 if t < 90 else 1e-4,
        ),
    ],
)
def test_schedules_follow_tensorflows_formulas(tmp_path, text, formula):
    config = steadydet.translate(pipeline(tmp_path, rate=text + " }"))["config"]
    schedule, peak = ScheduleConfig(**config["schedule"]), config["optimizer"]["lr"]
    rates = [peak * rate_factor(schedule, step, 200) for step in range(200)]
    assert rates == pytest.approx([formula(step) for step in range(200)], abs=1e-12)


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ({}, {"optimizer.ema_decay": 0, "augment.flip": 0, "augment.hue": 0, "eval_pause": None}),
        ({"evaluation": "use_moving_averages: true"}, {"optimizer.ema_decay": 0.9999}),
        ({"evaluation": "eval_interval_secs: 60 num_examples: 5"}, {"eval_pause": 60}),
        ({"evaluation": "metrics_set: 'pascal_voc_detection_metrics'"}, {"protocol": "voc"}),
        ({"evaluation": "metrics_set: 'coco_detection_metrics'"}, {"metric": "bbox.AP"}),
        ({"reader": "sample_1_of_n_examples: 20"}, {"eval_subset": 0.05}),
        ({"optimizer": "rms_prop_optimizer"}, {"optimizer.name": "rmsprop", "optimizer.eps": 1}),
        ({"optimizer": "adam_optimizer"}, {"optimizer.name": "adam"}),
        (
            {"training": "gradient_clipping_by_norm: 5 batch_size: 7"},
            {"optimizer.clip_norm": 5, "batch": 7},
        ),
        (
            {"training": "freeze_variables: '.*block[12].*'"},
            {"freeze": [r"^backbone\.body\.layer1\.", r"^backbone\.body\.layer2\."]},
        ),
        (
            {
                "training": "data_augmentation_options { random_rotation90 { probability: 0.2 } }"
                "data_augmentation_options { "
                "random_crop_image { min_area: 0.75 random_coef: 0.25 } }"
            },
            {"augment.rotate90": 0.2, "augment.cut": 0.75, "augment.cut_area": [0.75, 1]},
        ),
    ],
)
def test_fields_become_settings(tmp_path, parts, expected):
    config, _, _ = translated(pipeline(tmp_path, **parts))
    assert {key: config[key] for key in expected} == expected


def test_what_is_not_known_is_listed_and_what_changes_the_task_stops_the_run(tmp_path):
    file = pipeline(tmp_path, training="bach_size: 3", reader="num_keypoints: 17")
    assert translated(file)[1]["train_config.bach_size"] == "unsupported"
    with pytest.raises(InputError, match=r"pipeline.config, line \d+: num_keypoints asks for keyp"):
        steadydet.train(file)


@pytest.mark.parametrize(
    ("written", "files", "found"),
    [
        ("C:/tf/research/data/train.record", ["data/train.record"], "data/train.record"),
        (r"C:\tf\new\train.record", ["new/train.record", "train.record"], "new/train.record"),
        (r"C:\\tf\\data\\train.record", ["config/train.record"], "config/train.record"),
        ("/content/drive/train.record", ["annotations/train.record"], "annotations/train.record"),
        (
            "PATH_TO_BE_CONFIGURED/t-?????-of-00001",
            ["config/t-00000-of-00001"],
            "config/t-?????-of-00001",
        ),
        ("gs://${YOUR_GCS_BUCKET}/data/train.record", ["data/train.record"], "data/train.record"),
        (
            "/content/d/train.record",
            ["config/d/train_1-00000-of-00001"],
            "config/d/train_1-00000-of-00001",
        ),
    ],
)
def test_paths_from_other_machines_are_found_and_said(tmp_path, written, files, found):
    touch(tmp_path, *files)
    config, _, result = translated(pipeline(tmp_path / "config", records=(written, "gone")))
    assert config["data"] == str(tmp_path / found)
    assert config["data"] in result["notes"][0]


def test_two_paths_never_fold_into_one_file_and_a_missing_one_is_named(tmp_path):
    touch(tmp_path, "a.record", "label_map.pbtxt", "far/away/a.record")
    file = pipeline(tmp_path, records=("/content/train/a.record", "/content/valid/a.record"))
    with pytest.raises(InputError, match=r"/content/valid/a.record was not found.*--val.*--remap"):
        steadydet.train(file)
    config, _, result = translated(file, remap=f"/content/valid={tmp_path}/far/away")
    assert (config["val"], result["problems"]) == (str(tmp_path / "far/away/a.record"), [])


def test_a_bucket_stays_a_url(tmp_path, monkeypatch):
    monkeypatch.setattr(paths, "_has_driver", lambda url: True)
    touch(tmp_path, "t.record")
    config, _, _ = translated(pipeline(tmp_path, records=("gs://b/t.record", "s3://b/v-?-of-1")))
    assert (config["data"], config["val"]) == ("gs://b/t.record", "s3://b/v-?-of-1")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("batch_size: 2", "batch_size: two", r"line \d+: batch_size must be a whole number"),
        ("batch_size: 2", "batch_size: 0", r"line \d+: batch_size gives batch = 0"),
        ("resnet50", "resnet51", "'faster_rcnn_resnet51' is unknown.*--model"),
        ("momentum_optimizer", "sgd", "this optimizer is unknown"),
        (".003", "0", "never over 0"),
        ("model {", "item {", "no model .* --labels"),
    ],
)
def test_mistakes_name_their_place(tmp_path, old, new, message):
    file = pipeline(tmp_path)
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        steadydet.translate(file)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_under_any_name_means_the_same(tmp_path, encoding):
    file = pipeline(tmp_path)
    (tmp_path / "mine.txt").write_bytes(file.read_text().replace("\n", "\r\n").encode(encoding))
    assert translated(tmp_path / "mine.txt")[:2] == translated(file)[:2]


def test_any_value_in_any_field_is_taken_or_explained(tmp_path):
    rng, file = random.Random(0), tmp_path / "pipeline.config"
    odd = ["0", "-1", "1e30", "0.5", "nan", "'x'", "true", "{}", "[]", "99999", '"("']
    for _ in range(400):
        rate = rng.choice([DECAY, COSINE, f"{MANUAL} {DROPS}"]) + "}"
        text = pipeline(tmp_path, rng.choice([RCNN, SSD]), rate=rate).read_text()
        start, end = rng.choice([match.span(1) for match in re.finditer(r": ([^\s{]+)", text)])
        file.write_text(text[:start] + rng.choice(odd) + text[end:])
        with contextlib.suppress(InputError):
            assert set(translated(file)[1].values()) <= STATUSES


def test_every_real_config_translates_with_a_status_for_each_field(real_data):
    files = sorted(real_data("tfod_configs").rglob("*.config"))
    refused, unknown = [], set()
    for file in files:
        text = re.sub(r"#.*", "", file.read_text())
        for as_written in (False, True):
            _, statuses, result = translated(file, as_written=as_written)
            assert set(statuses.values()) <= STATUSES
            named = {part for path in statuses for part in re.findall(r"\w+", path)}
            assert set(re.findall(r"^\s*(\w+)\s*[:{]", text, re.MULTILINE)) <= named
            unknown |= {
                f["path"].split(".")[1] for f in result["fields"] if "no counterpart" in f["note"]
            }
        refused += [file.name] * any("asks for" in problem for problem in result["problems"])
    assert (len(files), len(refused)) == (116, 6)
    assert all("kpts" in name or "context" in name for name in refused)
    assert all(name.startswith(("parameterized_metric", "super_categories")) for name in unknown)


@pytest.mark.parametrize(
    ("records", "present"),
    [
        (("cars-train.record", "cars-test.record"), "cars-test.record"),
        (("cars-train.record", "cars-test.record"), "cars-train.record"),
        (("data/cells.tfrecord", "/content/valid/cells.tfrecord"), "data/cells.tfrecord"),
        (("train.record-?????-of-00002", "train_old.record"), "train_old.record"),
    ],
)
def test_another_split_is_never_taken_for_a_missing_one(tmp_path, records, present):
    touch(tmp_path, present, "label_map.pbtxt")
    (problem,) = steadydet.translate(pipeline(tmp_path, records=records))["problems"]
    assert f"input_path {records[records[0] == present]} was not found" in problem


@pytest.mark.parametrize(
    ("val", "options"),
    [
        ("PATH_TO_BE_CONFIGURED/v.record", {}),
        ("gone", {"val_split": 0}),
        ("t.record", {"data": "."}),
    ],
)
def test_a_run_can_do_without_the_evaluation_reader(tmp_path, val, options):
    touch(tmp_path, "t.record", "label_map.pbtxt")
    config, _, result = translated(pipeline(tmp_path, records=("t.record", val)), **options)
    assert (config["val"], result["problems"]) == (None, [])


def test_misspelt_and_doubled_fields_are_not_passed_off_as_translated(tmp_path):
    steps = [
        "random_horizontal_flip { probabilty: 0 }",
        "ssd_random_crop {}",
        "random_crop_image {}",
    ]
    steps += ["random_adjust_brightness {}", "random_pixel_value_scale {}"]
    training = " ".join(f"data_augmentation_options {{ {step} }}" for step in steps)
    file = pipeline(tmp_path, rate=COSINE + " hold_steps: 3 }", training=training)
    config, statuses, _ = translated(file)
    by_name = {path.rpartition(".")[2]: status for path, status in statuses.items()}
    assert {by_name[name] for name in ("probabilty", "hold_steps", "random_crop_image")} == {
        "unsupported"
    }
    assert (by_name["random_pixel_value_scale"], config["augment.brightness"]) == (
        "substituted",
        0.4,
    )


def test_coco_weights_bring_their_model_and_a_bucket_is_no_run_folder(tmp_path):
    config, _, _ = translated(pipeline(tmp_path, SSD), weights="coco")
    assert (config["model"], config["one_stage.anchor_size"]) == ("retinanet-r50", None)
    with pytest.raises(InputError, match="a folder on this machine"):
        steadydet.translate(pipeline(tmp_path), out="gs://bucket/run")


def test_a_config_is_read_from_a_url(tmp_path):
    fsspec = pytest.importorskip("fsspec")
    fsspec.filesystem("memory").pipe("/bucket/p.config", pipeline(tmp_path).read_bytes())
    assert translated("memory://bucket/p.config")[0]["model"] == "mask-rcnn-r50-atrous"


def test_other_data_needs_no_driver_for_the_configs_bucket(tmp_path, monkeypatch):
    monkeypatch.setattr(paths, "_has_driver", lambda url: False)
    file = pipeline(tmp_path, records=("gs://b/t.record", "gs://b/v.record"), labels="gs://b/m")
    assert translated(file)[0]["val"] == "gs://b/v.record"
    config, _, _ = translated(file, data="mine.record")
    assert config["val"] is config["labels"] is None
