import hashlib
import logging.handlers

import huggingface_hub
import pytest
import timm
import tiny
import torch
from safetensors.torch import load_file, save_file

from steadydet import InputError
from steadydet.core.classes import Category
from steadydet.core.reporter import SILENT
from steadydet.families.names import parse_name
from steadydet.models.weights.files import coco_file, imagenet_file, read_weights, write_weights
from steadydet.models.weights.tensor_file import write_tensors


@pytest.fixture
def saved(tmp_path):
    model = tiny.model()
    for parameter in model.parameters():
        parameter.data.normal_()
    write_weights(tmp_path / "model.safetensors", model.state_dict(), model.spec)
    return read_weights(tmp_path / "model.safetensors")


def test_new_classes_keep_everything_but_their_own_rows(saved):
    state = tiny.model(classes=[Category(7, "cat"), Category(9, "disc")], start=saved).state_dict()
    changed = {key for key, value in state.items() if not value.equal(saved.tensors[key])}
    layers = (
        "box_predictor.cls_score",
        "box_predictor.bbox_pred",
        "mask_predictor.mask_fcn_logits",
    )
    assert changed == {
        f"roi_heads.{layer}.{kind}" for layer in layers for kind in ("weight", "bias")
    }
    for key in changed:
        new, old = state[key].chunk(3), saved.tensors[key].chunk(4)
        assert new[0].equal(old[0])  # The background.
        if "cls_score" in key:  # In a softmax, a new class starts well under the known ones.
            assert new[1].allclose(old[1] - 5 * key.endswith("bias"))
        else:
            assert new[1].abs().max() < 0.1
        assert new[2].equal(old[1])


def test_a_mask_model_can_start_a_box_model(saved):
    state = tiny.model("faster-rcnn", start=saved).state_dict()
    assert all(value.equal(saved.tensors[key]) for key, value in state.items())


def test_weights_of_another_shape_are_refused(saved):
    with pytest.raises(InputError, match="Pass --model mask-rcnn-test_resnet"):
        tiny.model(name="mask-rcnn-r18", start=saved)
    with pytest.raises(InputError, match=r"does not match.*rcnn\.\* settings"):
        tiny.model(start=saved, channels=32)


def test_a_backbone_file_gives_timms_features_with_the_stem_and_norms_frozen(tmp_path):
    source = timm.create_model("test_resnet", zero_init_last=False).eval()
    for module in source.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.running_mean.normal_()
    save_file(source.state_dict(), tmp_path / "backbone.safetensors")
    weights = read_weights(tmp_path / "backbone.safetensors")
    body = tiny.model(start=weights).backbone.body
    pixels = torch.randn(1, 3, 64, 64)
    torch.testing.assert_close(body(pixels)[-1], source.forward_features(pixels))
    trainable = {name.split(".")[0] for name, p in body.named_parameters() if p.requires_grad}
    assert trainable == {"layer2", "layer3", "layer4"}
    assert not any(p.ndim == 1 for p in body.parameters())
    with pytest.raises(InputError, match="neither a detector nor timm's test_efficientnet"):
        tiny.model(name="mask-rcnn-test_efficientnet", start=weights)


def test_the_small_preset_takes_timms_file_whole_and_quietly(tmp_path, monkeypatch):
    log = logging.handlers.BufferingHandler(100)
    monkeypatch.setattr(logging.getLogger("timm"), "handlers", [log])
    source = timm.create_model("mobilenetv4_conv_small").eval()
    save_file(source.state_dict(), tmp_path / "backbone.safetensors")
    weights = read_weights(tmp_path / "backbone.safetensors")
    body = tiny.model(name="mask-rcnn-nano", start=weights).backbone.body
    pixels = torch.randn(1, 3, 64, 64)
    torch.testing.assert_close(body(pixels)[-1], source.forward_features(pixels))
    assert not any("Unexpected keys" in record.getMessage() for record in log.buffer)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_code_in_a_weights_file_is_never_run(tmp_path):
    torch.save({"model": Payload(tmp_path / "ran")}, tmp_path / "bad.pth")
    with pytest.raises(InputError, match="never run"):
        read_weights(tmp_path / "bad.pth")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("content", [b"", b"hello", b"PK\x03\x04 cut", b"\xff\0\0\0\0\0\0\0{}"])
def test_damaged_weights_name_the_file(content, tmp_path):
    (tmp_path / "w.pth").write_bytes(content)
    with pytest.raises(InputError, match=r"w\.pth: cannot read these weights"):
        read_weights(tmp_path / "w.pth")


def offline(*_, **__):
    raise OSError("no route to host")


def test_a_failed_download_says_how_to_pass_a_file(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr("steadydet.models.weights.download.urlopen", offline)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    with pytest.raises(
        InputError, match=r"maskrcnn_resnet50_fpn_v2_coco.*no route.*--weights FILE"
    ):
        coco_file(parse_name("mask-rcnn-r50-v2"), SILENT)
    with pytest.raises(InputError, match=r"timm/resnet18.*no route.*--weights FILE.*none"):
        imagenet_file(parse_name("mask-rcnn-r18"), SILENT)
    with pytest.raises(InputError, match="no published COCO weights for mask-rcnn-r18"):
        coco_file(parse_name("mask-rcnn-r18"), SILENT)


def test_our_writer_makes_what_the_library_reads(tmp_path):
    tensors = {
        "flags": torch.tensor([True, False, True]),
        "half": torch.randn(3).bfloat16(),
        "strided": torch.randn(4, 5).T,
        "count": torch.tensor(7),
    }
    digest = write_tensors(tmp_path / "t", tensors, {"note": "é"})
    torch.testing.assert_close(load_file(tmp_path / "t"), tensors, atol=0, rtol=0)
    assert digest == hashlib.sha256((tmp_path / "t").read_bytes()).hexdigest()
