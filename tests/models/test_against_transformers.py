"""DETR and RT-DETR against transformers' own forward pass, loss, and loading."""

import numpy as np
import pytest
import tiny
import torch
import transformers
from torchvision.ops import box_convert

import steadydet
from steadydet import InputError
from steadydet.core.classes import Category
from steadydet.core.reporter import SILENT
from steadydet.inference.stored_model import find_weights
from steadydet.models.build import build, spec_of
from steadydet.models.detr import denoising
from steadydet.models.weights.files import read_weights, write_weights

NAMES = ["rtdetr-test_resnet", "rtdetrv2-test_resnet", "detr-test_resnet"]
every_name = pytest.mark.parametrize("name", NAMES)


def shaken(name, **settings):
    """New heads start at zero, where many mistakes would not show."""
    model = tiny.model(name.partition("-")[0].removesuffix("v2"), name, **settings)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn(parameter.shape, generator=generator)
    return model


def in_transformers(model, folder):
    write_weights(folder / "model.safetensors", model.state_dict(), model.spec)
    model.write_companions(folder)
    theirs, report = transformers.AutoModelForObjectDetection.from_pretrained(
        folder, output_loading_info=True
    )
    assert not [key for key in report["missing_keys"] if "num_batches" not in key]
    return theirs


def their_inputs(model, images):
    inside = torch.zeros(images.pixels.shape[:3], dtype=torch.long)
    for mask, (height, width) in zip(inside, images.sizes.int().tolist(), strict=True):
        mask[:height, :width] = 1
    return {"pixel_values": model.normalised(images), "pixel_mask": inside}


def give_our_noise(patch, model, targets):
    used = denoising.Denoising(model.spec, targets.batch_objects).used
    draws = [denoising.draw_noise(seed, used, len(tiny.CLASSES)) for seed in targets.host_seeds]
    relabel, labels, signs, amounts = (torch.tensor(np.stack(p)) for p in zip(*draws, strict=True))
    uniform, whole = iter([relabel, amounts]), iter([labels.int(), (signs + 1) / 2])
    patch.setattr(torch, "rand_like", lambda *_, **__: next(uniform))
    patch.setattr(torch, "randint_like", lambda *_, **__: next(whole))


def score_only_ordinary_queries(theirs):
    """transformers 5.17 also matches the last layer's denoising queries, which 5.18 mends."""
    loss, count = theirs.loss_function, theirs.config.num_queries

    def mended(logits, labels, device, boxes, *rest, **options):
        return loss(logits[:, -count:], labels, device, boxes[:, -count:], *rest, **options)

    if transformers.__version__.startswith("5.17."):
        theirs.loss_function = mended


@every_name
@pytest.mark.parametrize("counts", [[3, 0, 5], [14, 1]])
def test_loss_and_gradients_equal_transformers(name, counts, tmp_path, monkeypatch):
    ours = shaken(name, **({} if "rt" in name else {"auxiliary": len(counts) == 2}))
    theirs = in_transformers(ours, tmp_path)
    images, targets = tiny.batch(counts, width=128, height=96, crowds=False)
    loss = sum(ours.losses(images, targets).values()) / len(counts)
    loss.backward()
    frames = [[128 - 3 * image * ("rt" not in name), 96] * 2 for image in range(len(counts))]
    shares = box_convert(targets.objects.xyxy / torch.tensor(frames)[:, None], "xyxy", "cxcywh")
    labels = [
        {"class_labels": targets.labels[image, :count], "boxes": shares[image, :count]}
        for image, count in enumerate(counts)
    ]
    if "rt" in name:  # Only these two flags, so that batch norm stays frozen.
        theirs.training = theirs.model.training = True
        give_our_noise(monkeypatch, ours, targets)
        score_only_ordinary_queries(theirs)
    theirs.requires_grad_(True)
    expected = theirs(**their_inputs(ours, images), labels=labels).loss
    expected.backward()
    wanted = dict(theirs.named_parameters(remove_duplicate=False))
    pairs = [(own.grad, wanted[key].grad) for key, own in ours.named_parameters()]
    got, wanted = (torch.cat([g.flatten() for g in side]) for side in zip(*pairs, strict=True))
    assert loss.item() == pytest.approx(expected.item(), rel=1e-4)
    assert (got - wanted).norm() < 1e-4 * wanted.norm()


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {}) for name in NAMES),
        ("rtdetrv2-test_resnet", {"sampling": "discrete", "points": 2}),
        ("rtdetr-test_resnet", {"eval_layer": 0}),
        ("rtdetr-test_efficientnet", {}),
        ("rtdetr-r18", {}),
    ],
)
def test_transformers_loads_a_checkpoint_and_finds_the_same(name, settings, tmp_path):
    ours = shaken(name, **settings)
    theirs, (images, _) = in_transformers(ours, tmp_path), tiny.batch([0])
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path)
    with torch.no_grad():
        output = theirs(**their_inputs(ours, images))
    (expected,) = processor.post_process_object_detection(output, 0.0, images.sizes.int().tolist())
    best = expected["scores"].topk(10).indices
    (found,) = ours.detect(images, 10)
    torch.testing.assert_close(found.scores, expected["scores"][best], atol=1e-4, rtol=0)
    torch.testing.assert_close(found.xyxy, expected["boxes"][best], atol=0.01, rtol=0)
    assert found.labels.equal(expected["labels"][best])
    assert theirs.config.id2label == {0: "disc", 1: "square", 2: "triangle"}


@every_name
def test_a_folder_that_transformers_saved_loads_here(name, tmp_path):
    ours, (images, _) = shaken(name), tiny.batch([0])
    in_transformers(ours, tmp_path).save_pretrained(tmp_path / "theirs")
    transformers.AutoImageProcessor.from_pretrained(tmp_path).save_pretrained(tmp_path / "theirs")
    weights = find_weights(str(tmp_path / "theirs"), SILENT)
    spec = spec_of(weights)
    assert (spec.name, spec.resizing, spec.mean) == (name, ours.spec.resizing, ours.spec.mean)
    assert [category.name for category in spec.classes] == ["disc", "square", "triangle"]
    again = build(spec, weights, 0, SILENT)
    assert again.detect(images, 10)[0].xyxy.equal(ours.detect(images, 10)[0].xyxy)


@pytest.mark.parametrize("family", ["rtdetr", "detr"])
def test_new_classes_keep_the_rows_of_known_ones(family, tmp_path):
    source = shaken(tiny.FAMILIES[family]["model"])
    write_weights(tmp_path / "w", source.state_dict(), source.spec)
    classes = [Category(7, "star"), Category(8, "disc")]
    tuned = tiny.model(family, classes=classes, start=read_weights(tmp_path / "w"), queries=45)
    old, new = source.state_dict(), tuned.state_dict()
    changed = [key for key in old if key.startswith(source.class_layers)]
    assert changed
    for key in changed:
        assert new[key][1].equal(old[key][0])
        assert len(new[key]) == 2 or new[key][2].equal(old[key][3])
    assert len(tuned.detect(tiny.batch([0])[0], 45)[0].scores) == 45


def test_a_config_that_changes_the_meaning_of_the_weights_is_refused(tmp_path):
    theirs = in_transformers(shaken(NAMES[0]), tmp_path)
    theirs.config.activation_function = "relu"
    theirs.save_pretrained(tmp_path / "theirs")
    with pytest.raises(InputError, match=r"config.json.*activation_function is 'relu'"):
        find_weights(str(tmp_path / "theirs"), SILENT)


def test_denoising_is_capped_and_ordinary_queries_cannot_see_it():
    spec = tiny.model("rtdetr").spec
    plan = denoising.Denoising(spec, [2000, 3])
    assert (plan.used, plan.queries) == (48, 48)
    plan = denoising.Denoising(spec, [5, 3])
    allowed = plan.may_attend(30, torch.device("cpu"))[0, 0]
    assert (plan.used, plan.queries) == (20, 24)
    assert not allowed[24:, :24].any()
    assert allowed[:, 24:].all()
    assert allowed[0, :24].tolist() == [True] * 10 + [False] * 14


def test_a_query_inside_a_crowd_is_not_taught_to_be_background():
    model, pixels = tiny.model("detr"), np.zeros((64, 96, 3), np.uint8)
    plain, crowded = (
        tiny.uploaded([tiny.sample(pixels, np.zeros((0, 4)), [], crowds=crowds)], (96, 64))
        for crowds in (None, [0, 0, 96, 64])
    )
    assert model.losses(*plain)["class"] > 0
    assert model.losses(*crowded)["class"] == 0


def test_more_objects_than_queries_is_a_warning_that_names_the_setting(shapes, tmp_path, capsys):
    options = tiny.options(shapes, tmp_path / "run", "rtdetr")
    steadydet.plan(**options | {"detr": options["detr"] | {"queries": 1}})
    assert "--set detr.queries=100" in capsys.readouterr().err
