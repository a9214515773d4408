"""Reading TensorFlow's files, and what is said of those that cannot be used."""

import numpy as np
import pytest
import tf_files
from tf_files import field, node

from steadydet.core.errors import InputError
from steadydet.core.tensorflow.graph import clips_before_suppression
from steadydet.core.tensorflow.saved import find_saved, open_variables

VARIABLES = {"a/weights": np.arange(24, dtype=np.float32).reshape(1, 2, 3, 4)}
VARIABLES |= {"a/weights/Momentum": np.ones(2, np.float32), "global_step": np.array(70_000)}
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 99\n"


def test_a_checkpoint_gives_its_networks_variables_and_its_step(tmp_path):
    variables = open_variables(
        find_saved(tf_files.write_checkpoint(tmp_path / "m.ckpt", VARIABLES))
    )
    assert (variables.shapes, variables.step) == ({"a/weights": (1, 2, 3, 4)}, 70_000)
    assert (variables.read("a/weights") == VARIABLES["a/weights"]).all()


def test_every_part_of_a_checkpoint_stands_for_it_and_a_folder_for_its_latest(tmp_path):
    for step in (9, 21):
        tf_files.write_checkpoint(tmp_path / f"ckpt-{step}", VARIABLES)
    for name in ("", "ckpt-21", "ckpt-21.index", "ckpt-21.data-00000-of-00001"):
        assert find_saved(tmp_path / name) == tmp_path / "ckpt-21.index"
    (tmp_path / "checkpoint").write_text('model_checkpoint_path: "C:\\\\old\\\\ckpt-9"\r\n')
    assert find_saved(tmp_path) == find_saved(tmp_path / "checkpoint") == tmp_path / "ckpt-9.index"


@pytest.mark.parametrize(
    ("ending", "change", "message"),
    [
        ("data-00000-of-00001", None, "is missing, and m.index only lists"),
        ("data-00000-of-00001", lambda content: POINTER, "git lfs pull"),
        ("index", lambda content: POINTER, "git lfs pull"),
        ("data-00000-of-00001", lambda content: content[:-9], "ends after 103 of its 112 bytes"),
        ("data-00000-of-00001", lambda content: b"\1" + content[1:], "weights fails its checksum"),
        ("index", lambda content: b"\1" + content[1:], "fails its checksum"),
        ("index", lambda content: content[:-1], "does not end as"),
    ],
)
def test_each_kind_of_damage_has_its_message(ending, change, message, tmp_path):
    file = tf_files.write_checkpoint(tmp_path / "m", VARIABLES).with_suffix(f".{ending}")
    file.write_bytes(change(file.read_bytes())) if change else file.unlink()
    with pytest.raises(InputError, match=message):
        open_variables(tmp_path / "m.index").read("a/weights")


def test_an_export_whose_checkpoint_is_unusable_is_read_from_its_graph(tmp_path):
    tf_files.write_checkpoint(tmp_path / "m", VARIABLES).with_suffix(".index").write_bytes(POINTER)
    (graph := tmp_path / "frozen_inference_graph.pb").write_bytes(tf_files.graph(VARIABLES))
    assert find_saved(tmp_path) == graph
    assert (open_variables(graph).read("a/weights") == VARIABLES["a/weights"]).all()


def test_a_short_list_of_floats_repeats_its_last_value(tmp_path):
    tensor = field(1, 1) + field(2, tf_files.shape_of(np.zeros(3)))
    tensor += field(5, np.array([1, 2], np.float32).tobytes())
    graph = node("a/gamma", "Const", field(5, field(1, "value") + field(2, field(8, tensor))))
    (file := tmp_path / "saved_model.pb").write_bytes(field(1, 1) + field(2, field(2, graph)))
    assert open_variables(file).read("a/gamma").tolist() == [1, 2, 2]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (node("a/weights_quant/FakeQuant", "FakeQuantWithMinMaxVars"), "for quantisation"),
        (node("a/mul/_7__cf__7", "Const"), "optimised graph"),
        (node("x", "Placeholder"), "holds no weights"),
        (b"", "damaged"),
        (b"\x0a\xff\xff\x03abc", "ends too soon"),
    ],
)
def test_each_unusable_graph_has_its_message(content, message, tmp_path):
    (file := tmp_path / "g.pb").write_bytes(content)
    with pytest.raises(InputError, match=message):
        open_variables(file)


@pytest.mark.parametrize(("source", "is_first"), [("a/ClipToWindow/Gather", True), ("a/b", False)])
def test_a_graph_shows_whether_it_clips_before_nms(source, is_first, tmp_path):
    (file := tmp_path / "g.pb").write_bytes(node("n", "NonMaxSuppressionV2", field(3, source)))
    assert clips_before_suppression(file) == is_first
