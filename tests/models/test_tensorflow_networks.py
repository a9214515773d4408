"""TensorFlow's networks against TensorFlow's own detections, and real checkpoints' indexes."""

import json
import tarfile
from collections import Counter

import numpy as np
import pytest
import tiny
import torch
from PIL import Image
from pycocotools import mask as coco_mask
from tf_files import dense_paste
from torch.nn import functional

import steadydet
from steadydet.core.classes import Category
from steadydet.core.geometry.paste import paste_on_corners
from steadydet.core.tensorflow.bundle import model_keys, read_index
from steadydet.core.tensorflow.variables import Variables
from steadydet.data.pixels.decode import UPRIGHT
from steadydet.data.pixels.pointwise import resampled
from steadydet.families.names import parse_name
from steadydet.families.table import FAMILIES
from steadydet.models.build import network_class, training_spec
from steadydet.models.tensorflow.carrying import pair, sources
from steadydet.models.tensorflow.description import configured_spec, fitted_to

FIRST_VERSION = (
    *("frcnn_inception_v2_training", "frcnn_inception_v2_zoo", "ssd_mobilenet_v1_zoo"),
    *("ssd_mobilenet_v2_training_ema", "ssd_mobilenet_v2_zoo"),
)
# How many variables each has that nothing uses: EfficientNet's classifier and last block.
SECOND_VERSION = {
    **dict.fromkeys(("efficientdet_d0", "efficientdet_d0_saved_model"), 7),
    "efficientdet_d1_zoo": 26,
    **{f"fpnlite_{kind}": 0 for kind in ("saved_model", "training", "zoo", "zoo_saved_model")},
    **dict.fromkeys(("frcnn_resnet50_saved_model", "frcnn_resnet50_zoo"), 0),
    **dict.fromkeys(("ssd_mobilenet_v1_fpn_zoo", "ssd_resnet50_fpn"), 0),
    "ssd_resnet50_fpn_saved_model": 0,
}


def on_meta(spec):
    with torch.device("meta"):
        return network_class(spec.parsed_name)(spec)


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("tf1_mask_rcnn_inception_v2", "train"),
        ("tf2_ssd_mobilenet_v2_fpnlite_b", "export/saved_model"),
    ],
)
def test_tensorflows_best_detections_are_ours(name, part, real_data, tmp_path):
    with tarfile.open(real_data("tf_checkpoints") / f"{name}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    model = steadydet.load(tmp_path / name / part, threshold=0, device="cpu", precision="fp32")
    assert model.classes[1] == "class1"
    for theirs in json.loads((tmp_path / name / "detections.json").read_text())["images"][1:]:
        ours = model.predict(real_data("coco_val2017") / "images" / theirs["image"])
        assert ours.class_ids[:20] == theirs["classes"]
        assert ours.scores[:20] == pytest.approx(theirs["scores"], abs=1e-4)
        assert ours.xyxy[:20] == pytest.approx(np.array(theirs["boxes"]), abs=0.05)
        for row, soft in enumerate(theirs.get("box_masks", ())):
            mask = dense_paste(soft, theirs["boxes"][row], theirs["height"], theirs["width"])
            assert (mask & ours.mask(row)).sum() >= 0.98 * (mask | ours.mask(row)).sum()


@pytest.mark.parametrize("name", FIRST_VERSION)
def test_every_variable_of_a_real_checkpoint_has_its_tensor(name, real_data):
    (index,) = (real_data("tf_checkpoints") / "indexes" / name).glob("*.index")
    entries = read_index(index)
    shapes = {key: entries[key].shape for key in model_keys(entries)}
    model = on_meta(fitted_to(configured_spec(index), Variables(index, shapes, None)))
    found, faults, spare = pair(model, shapes)
    assert (faults, spare, found.keys()) == ({}, [], model.state_dict().keys())


@pytest.mark.parametrize(("name", "unused"), SECOND_VERSION.items())
def test_a_real_keras_checkpoint_has_our_tensors_shapes(name, unused, real_data):
    """Its names are in the data file, which these lack. So only the shapes can be compared."""
    (index,) = (real_data("tf_checkpoints") / "indexes" / f"tf2_{name}").glob("*.index")
    entries, config = read_index(index), index.with_name("pipeline.config").read_text()
    count = int(config.partition("num_classes:")[2].split()[0])
    model = on_meta(configured_spec(index).changed(classes=[Category(1, None)] * count))
    theirs = Counter(entries[key].shape for key in model_keys(entries))
    ours = Counter(source.shape for _, source in sources(model))
    assert ((ours - theirs).total(), (theirs - ours).total()) == (0, unused)
    with pytest.raises(steadydet.InputError, match="only lists what it holds"):
        steadydet.load(index)


def test_a_real_quantised_checkpoint_is_refused(real_data):
    with pytest.raises(steadydet.InputError, match="trained for quantisation"):
        steadydet.load(real_data("tf_checkpoints") / "indexes" / "ssd_mobilenet_v1_quantized")


@pytest.mark.parametrize(
    "name",
    [
        f"{family.name}-{rest}"
        for family in FAMILIES.values()
        for rest in family.fixed_models[::3]
        if family.name.startswith("tf-")
    ],
)
def test_networks_build_by_name_and_give_each_anchor_its_outputs(name):
    settings = {"size": (128, 128)} | tiny.FROZEN
    model = on_meta(training_spec(parse_name(name), tiny.CLASSES, None, settings))
    features = model.features(torch.zeros((1, 3, 128, 128), device="meta"))
    if parse_name(name).is_rcnn:
        assert features[1].shape == (1, 8 * 8 * 12)
    else:
        maps = features[len(features) // 2 :]
        anchors = model.anchors_of((128, 128), [level.shape[1:3] for level in maps])
        assert [4 * len(level) for level in anchors] == [level.numel() for level in maps]


def test_the_mask_head_equals_enlarging_and_then_convolving():
    head = tiny.model("tf-mask-rcnn", mask_convs=3).roi_heads.mask_head
    x, slots = torch.randn(5, head.layers[0][0].in_channels, 4, 4), torch.tensor([1, 3, 2, 1, 1])
    plain = functional.interpolate(x, 15, mode="bilinear", align_corners=True)
    plain = head.last(functional.pad(torch.nn.Sequential(*head.layers)(plain), [1] * 4))
    torch.testing.assert_close(head(x, slots), plain[range(5), slots])


@pytest.mark.parametrize("seed", range(20))
def test_pasting_on_corners_equals_sampling_every_pixel(seed):
    rng = np.random.default_rng(seed)
    soft, box = rng.random((7, 7)), tiny.random_boxes(rng, 1)[0].numpy()
    pasted = coco_mask.decode(paste_on_corners(soft, box, 64, 96).coco())
    assert (pasted == dense_paste(soft, box, 64, 96)).all()


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("size", [(17, 11), (70, 50)])
def test_pointwise_resampling_starts_at_the_upright_images_corner(orientation, size):
    stored = Image.fromarray(np.random.default_rng(0).integers(0, 256, (30, 41, 3), np.uint8))
    upright = stored.transpose(UPRIGHT[orientation]) if orientation > 1 else stored
    expected = np.asarray(upright, float)
    for axis, count in enumerate(size[::-1]):
        old = np.arange(length := expected.shape[axis])
        places = np.arange(count) * length / count
        expected = np.apply_along_axis(lambda line: np.interp(places, old, line), axis, expected)  # noqa: B023
    found = resampled(stored, (0, 0, *upright.size), size, orientation)
    assert found == pytest.approx(expected, abs=0.01)
