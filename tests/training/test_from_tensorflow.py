"""Starting from TensorFlow's checkpoints, and going on with its runs."""

import shutil

import numpy as np
import pipelines
import pytest
import tf_files
import tiny
from safetensors.numpy import load_file

import steadydet
from steadydet.cli.main import run
from steadydet.core.tensorflow.saved import open_variables
from steadydet.models.tensorflow.description import configured_spec, fitted_to
from steadydet.run_folder.folder import local_weights

STEM, HEAD = "MobilenetV1/Conv2d_0/weights", "BoxPredictor_0/ClassPredictor/biases"
STILL = "constant_learning_rate { learning_rate: 1e-12 }"


def train(config, data, out, **changes):
    options = tiny.options(data, out, steps=1, batch=2) | changes
    for key in {"model", "rcnn", "weights", "size"} - changes.keys():
        del options[key]
    return steadydet.train(config, **options)


def holds(run_folder, variables):
    """Whether the run's model has TensorFlow's stem, and whether it has its head."""
    ours = load_file(local_weights(run_folder))
    stem = ours["backbone.body.stem.0.weight"].transpose(2, 3, 1, 0)
    head = ours["head.classification_head.0.1.bias"]
    return tuple(np.allclose(a, variables[b], atol=1e-6) for a, b in ((stem, STEM), (head, HEAD)))


def test_a_run_goes_on_from_its_step_and_leaves_tensorflows_files(shapes, tmp_path, capsys):
    variables = tf_files.training_folder(folder := tmp_path / "training", rate=STILL)
    before = {file: file.read_bytes() for file in folder.iterdir()}
    flags = [f"--pipeline_config_path={folder / 'pipeline.config'}", f"--model_dir={folder}"]
    flags += [f"--data={shapes}", "--set=workers=0", "--set=report.html=false", "--device=cpu"]
    assert run(["train", *flags, "--num_train_steps=1000"]) == 2
    assert "is at step 1,000, and the run ends at 1,000" in capsys.readouterr().err
    for steps in (1002, 1003):
        assert run(["train", *flags, f"--num_train_steps={steps}"]) == 0
    assert "optimizer's state" in capsys.readouterr().err
    assert [event["step"] for event in tiny.events(folder, "step")] == [1001, 1002, 1003]
    assert holds(folder, variables) == (True, True)
    assert {file: file.read_bytes() for file in before} == before


@pytest.mark.parametrize(
    ("kind", "has_head"),
    [
        ('fine_tune_checkpoint_type: "full"', True),
        ("from_detection_checkpoint: true load_all_detection_checkpoint_vars: true", True),
        ('fine_tune_checkpoint_type: "detection"', False),
        ('fine_tune_checkpoint_type: "classification"', False),
    ],
)
def test_a_checkpoint_fills_what_its_type_says(kind, has_head, shapes, tmp_path):
    variables = tf_files.training_folder(tmp_path / "zoo")
    start = f'fine_tune_checkpoint: "C:/old/zoo/model.ckpt-1000" {kind}'
    config = pipelines.pipeline(tmp_path, tf_files.SSD, rate=STILL, training=start)
    train(config, shapes, tmp_path / "run")
    assert holds(tmp_path / "run", variables) == (True, has_head)
    shutil.rmtree(tmp_path / "zoo")
    assert train(config, shapes, tmp_path / "run", steps=2)["steps"] == 2


def test_heads_for_other_anchors_start_anew_and_say_so(shapes, tmp_path, capsys):
    tf_files.training_folder(tmp_path / "zoo")
    start = 'fine_tune_checkpoint: "zoo/model.ckpt-1000" fine_tune_checkpoint_type: "full"'
    config = pipelines.pipeline(
        tmp_path, tf_files.SSD.replace("[1, 2]", "[1, 2, 3]"), training=start
    )
    assert train(config, shapes, tmp_path / "run")["steps"] == 1
    assert "of the heads start untrained" in capsys.readouterr().err


def test_a_run_that_began_on_a_substitute_resumes_on_it(shapes, tmp_path):
    config = pipelines.pipeline(tmp_path, tf_files.SSD, rate=STILL)
    assert train(config, shapes, tmp_path / "run", weights="none")["steps"] == 1
    tf_files.training_folder(tmp_path / "run")
    assert (
        train(config, shapes, tmp_path / "run", weights="none", steps=2, as_written=True)["steps"]
        == 2
    )
    assert steadydet.load(tmp_path / "run").name == "ssd-mobilenetv1"


def test_without_a_checkpoint_only_as_written_builds_the_true_network(shapes, tmp_path):
    config = pipelines.pipeline(tmp_path, tf_files.SSD)
    plain, written = (
        steadydet.translate(config, data=shapes, as_written=each) for each in (False, True)
    )
    assert plain["config"]["model"] == "ssd-mobilenetv1"
    assert any("--as-written builds tf-ssd-mobilenetv1" in each["note"] for each in plain["fields"])
    assert (written["config"]["model"], written["config"]["weights"]) == (
        "tf-ssd-mobilenetv1",
        "none",
    )


def test_a_folder_serves_as_weights_and_as_a_model_with_no_config_named(shapes, tmp_path):
    variables = tf_files.training_folder(folder := tmp_path / "training")
    train(None, shapes, tmp_path / "run", weights=folder, optimizer={"lr": 1e-12})
    assert holds(tmp_path / "run", variables) == (True, True)
    ours, theirs = (
        steadydet.evaluate(model, shapes, max_dets=10) for model in (tmp_path / "run", folder)
    )
    assert ours["metrics"]["bbox"] == pytest.approx(theirs["metrics"]["bbox"], abs=1e-4)


def test_averages_are_taken_only_if_the_config_evaluates_them(tmp_path):
    image, scores = np.full((40, 50, 3), 90, np.uint8), []
    for asks, is_swapped in ((False, False), (True, True), (False, True)):
        folder = tmp_path / f"{asks}{is_swapped}"
        variables = tf_files.training_folder(folder, evaluation=f"use_moving_averages: {asks}")
        if is_swapped:
            variables |= {
                f"{HEAD}/ExponentialMovingAverage": variables[HEAD],
                HEAD: variables[HEAD] + 9,
            }
        tf_files.write_checkpoint(folder / "model.ckpt-1000", variables)
        scores.append(steadydet.load(folder, threshold=0).predict(image).scores.tolist())
    assert scores[0] == scores[1] != scores[2]


def test_a_missing_or_wrong_config_and_label_map_are_named(tmp_path):
    tf_files.training_folder(folder := tmp_path / "a/b/c/training")
    (names := tmp_path / "names.txt").write_text("x\ny\nz")
    assert steadydet.load(folder, labels=names).classes == {1: "x", 2: "y", 3: "z"}
    names.write_text("w\nx\ny\nz")
    with pytest.raises(steadydet.InputError, match="has ids up to 4"):
        steadydet.load(folder, labels=names)
    config = pipelines.pipeline(folder, tf_files.SSD.replace("0.125", "0.5"))
    with pytest.raises(steadydet.InputError, match=r"does not hold tf-ssd.*the config makes it"):
        steadydet.load(folder)
    config.write_text(config.read_text().replace("ssd_mobilenet_v1", "ssd_inception_v3"))
    with pytest.raises(steadydet.InputError, match=r"ssd_inception_v3.*cannot be built here"):
        steadydet.load(folder)
    config.unlink()
    with pytest.raises(steadydet.InputError, match=r"no pipeline\.config is near"):
        steadydet.load(folder)


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        ("weighted_sigmoid {}", (False, 0)),
        ("weighted_sigmoid_focal {}", (False, 2)),
        ("weighted_sigmoid_focal { alpha: 0.75 gamma: 1 }", (True, 1)),
    ],
)
def test_the_configs_class_loss_is_the_models(loss, expected, tmp_path):
    pipelines.pipeline(tmp_path, tf_files.SSD.replace("weighted_sigmoid {}", loss))
    head = configured_spec(tmp_path / "model.ckpt").one_stage
    assert (head.use_focal_alpha, head.focal_gamma) == expected


def test_the_configs_label_map_may_have_fewer_classes_than_the_model(tmp_path):
    tf_files.training_folder(tmp_path, labels="short.pbtxt")
    (tmp_path / "short.pbtxt").write_text("item { id: 1 name: 'raccoon' }")
    assert steadydet.load(tmp_path).classes == {1: "raccoon", 2: "2", 3: "3"}


def test_eval_takes_the_config_that_its_flag_names(shapes, tmp_path):
    tf_files.training_folder(folder := tmp_path / "a/b/c/training")
    config = (folder / "pipeline.config").rename(tmp_path / "mine #1.txt")
    flags = [f"--checkpoint_dir={folder}", "--run_once", f"--data={shapes}", "--set=workers=0"]
    assert run(["eval", *flags]) == 2
    assert run(["eval", *flags, f"--pipeline_config_path={config}"]) == 0


def test_our_checkpoint_of_a_true_network_starts_another_run_of_its_config(shapes, tmp_path):
    variables = tf_files.training_folder(folder := tmp_path / "training", rate=STILL)
    train(None, shapes, tmp_path / "first", weights=folder, optimizer={"lr": 1e-12})
    for steps in (1, 2):
        options = {"weights": tmp_path / "first", "steps": steps}
        train(folder / "pipeline.config", shapes, tmp_path / "next", **options)
    assert holds(tmp_path / "next", variables) == (True, True)


def test_a_classifiers_checkpoint_says_nothing_about_the_neck(tmp_path):
    tf_files.training_folder(tmp_path)
    spec = configured_spec(tmp_path / "any")
    network = spec.network.model_copy(update={"restored": "backbone", "separable_neck": True})
    variables = open_variables(local_weights(tmp_path))
    assert fitted_to(spec.changed(tensorflow=network), variables).network.separable_neck


@pytest.mark.parametrize("name", ["mine.pb", "saved_model/saved_model.pb"])
def test_any_graph_of_an_export_says_when_boxes_are_clipped(name, tmp_path):
    tf_files.training_folder(tmp_path)
    (graph := tmp_path / name).parent.mkdir(exist_ok=True)
    graph.write_bytes(tf_files.node("n", "NonMaxSuppressionV2", tf_files.field(3, "ClipToWindow")))
    variables = open_variables(local_weights(tmp_path))
    assert fitted_to(configured_spec(graph), variables).network.clips_before_nms


def test_a_shard_without_its_index_is_named(tmp_path):
    tf_files.training_folder(tmp_path)
    (tmp_path / "model.ckpt-1000.index").unlink()
    with pytest.raises(steadydet.InputError, match=r"model\.ckpt-1000\.index is missing"):
        steadydet.load(tmp_path)
