import json

import pytest
import tiny
from notes import Notes
from pipelines import FINE_TUNES, RCNN, SSD, pipeline

from steadydet import InputError
from steadydet.cli.main import run
from steadydet.cli.tfod_flags import rewrite


def rewritten(line):
    said = Notes()
    return " ".join(rewrite(line.split(), said)), said


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        (
            "train --pipeline_config_path=p --model_dir d --num_train_steps 9 --alsologtostderr",
            "train p --out=d --steps=9",
        ),
        (
            "train --logtostderr -train_dir=d --pipeline_config_path p --ram 2G --num_clones=1",
            "train p --out=d --ram 2G",
        ),
        (
            "train p --sample_1_of_n_eval_examples=4 --nouse_tpu --clone_on_cpu=True",
            "train --eval-subset=0.25 p --device=cpu",
        ),
        ("train p --checkpoint_every_n=50 --checkpoint_dir=", "train --set=checkpoint.steps=50 p"),
        (
            "train --model_config_path=m --train_config_path=t",
            "train --config-part=model=m --config-part=train_config=t",
        ),
        (
            "train --model_dir=d --checkpoint_dir=d --as-written --batch 4 --json",
            "eval d --watch --json",
        ),
        ("eval --checkpoint_dir c --run_once --eval_training_data=false", "eval c"),
        (
            "eval --checkpoint_dir c --norun_once --sample_1_of_n_eval_examples 2",
            "eval c --watch --subset=0.5",
        ),
        (
            "train p --checkpoint_dir=d --data t --val v --set workers=0 --set seed=1",
            "eval d --watch --data=v --set=workers=0",
        ),
        (
            "eval --checkpoint_dir=d --eval_training_data --data x",
            "eval d --watch --subset=0.2 --data x",
        ),
        ("train p --norecord_summaries", "train p --set=report.tensorboard=false"),
        ("train p --record_summaries=false --checkpoint_dir=d --val v", "eval d --watch --data=v"),
        ("eval --checkpoint_dir=d --eval_dir=e", "eval d --watch --out=e"),
        ("eval run --data d", "eval run --data d"),
    ],
)
def test_flags_become_options(flags, options):
    assert rewritten(flags) == (options, [])


def test_a_flag_with_no_effect_gets_a_line_and_a_bad_one_an_error():
    _, said = rewritten("train p --num_workers=2 --run_once")
    assert "torchrun" in said[0] and "--run_once has no effect" in said[1]
    options, said = rewritten("eval --checkpoint_dir=d --eval_dir=gs://b/e")
    assert options == "eval d --watch" and "not on this machine" in said[0]
    faults = ("--use_tpu", "--run_once=maybe", "--norun_once=1", "--model_dir")
    for line in (*faults, "--sample_1_of_n_eval_examples=0"):
        with pytest.raises(InputError, match=line.partition("=")[0]):
            rewritten(f"train {line}")


def test_a_project_from_another_machine_trains_resumes_and_is_scored(real_data, tmp_path, capsys):
    data = real_data("tfod_records") / "anki_cars"
    paths = {"records": ["C:/cars/test.record"] * 2, "labels": "C:/cars/label_map.pbtxt"}
    file = pipeline(tmp_path, SSD, evaluation="num_examples: 5", **paths)
    command = [f"--pipeline_config_path={file}", "--model_dir", str(tmp_path), "--json"]
    command += ["--remap", f"C:/cars={data}", "--weights=none", "--device=cpu"]

    def result(*flags):
        assert run(["train", *command, *flags]) == 0
        output = capsys.readouterr()
        return json.loads(output.out), output.err

    summary, said = result()
    assert (summary["steps"], summary["images"]) == (2, 36)
    assert "substituted: num_examples: every evaluation covers every image" in said
    assert result("--num_train_steps=3")[0]["steps"] == 3
    scores, _ = result(f"--checkpoint_dir={tmp_path}")
    assert (scores["step"], scores["images"], scores["estimate"]) == (3, 36, False)
    scores, _ = result(f"--checkpoint_dir={tmp_path}", "--eval_on_train_data", "--run_once")
    assert (scores["images"], scores["estimate"]) == (7, True)


def test_a_config_trains_on_other_data_with_its_pause_and_frozen_parts(shapes, tmp_path, capsys):
    training = f"{FINE_TUNES} freeze_variables: 'FeatureExtractor'"
    file = pipeline(tmp_path, RCNN, training=training, evaluation="eval_interval_secs: 0")
    settings = tiny.options(shapes, tmp_path / "run", steps=3)
    assert run(["train", str(file), *tiny.command("train", settings)[4:]]) == 0
    assert json.loads(capsys.readouterr().out)["evaluations"] == 3
    stored = (tmp_path / "run/checkpoints/step-00000003/training.safetensors").read_bytes()
    assert b"/rpn.head" in stored and b"/backbone." not in stored
    assert run(["config", str(file)]) == 0
    printed = capsys.readouterr().out
    assert "translated   train_config.freeze_variables" in printed
    assert "Problem: " in printed and "train.record was not found" in printed


def test_the_old_three_files_make_one_config(tmp_path, capsys):
    parts = {"model": RCNN, "train": "batch_size: 3", "input": "label_map_path: 'm'"}
    flags = []
    for name, text in parts.items():
        (tmp_path / name).write_text(text)
        flags.append(f"--{name}_config_path={tmp_path / name}")
    assert run(["config", *flags, "--data=d", "--json"]) == 0
    config = json.loads(capsys.readouterr().out)["config"]
    assert (config["model"], config["batch"]) == ("mask-rcnn-r50-atrous", 3)
