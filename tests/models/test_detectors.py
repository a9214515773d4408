"""What every Detector must do, whatever its family."""

import pytest
import tiny
import torch
from simulated_gpu import take_gpu_branches
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torchvision.ops import nms

from steadydet import InputError
from steadydet.models import boxes, host, matching, scratch, suppression
from steadydet.models.boxes import PaddedBoxes
from steadydet.models.norms import FrozenNorm

every_family = pytest.mark.parametrize("family", tiny.FAMILIES)


def gradient(model, object_counts, parts=(slice(None),), **options):
    model.zero_grad()
    total = 0
    for part in parts:
        loss = sum(model.losses(*tiny.batch(object_counts, part=part, **options)).values())
        loss.backward()
        total += loss.item()
    return total, torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])


@every_family
def test_splitting_a_batch_changes_the_gradient_only_by_rounding(family, branches):
    model, counts = tiny.model(family), [3, 0, 12, 1]
    whole_loss, whole = gradient(model, counts)
    split_loss, split = gradient(model, counts, [slice(0, 1), slice(1, 4)])
    assert split_loss == pytest.approx(whole_loss, rel=1e-5)
    assert (whole - split).norm() < 1e-4 * whole.norm()


@every_family
@pytest.mark.parametrize("scratch_bytes", [10**8, 10**4])
def test_a_gpus_branches_learn_and_find_what_a_cpus_do(family, scratch_bytes, monkeypatch):
    model, counts, results = tiny.model(family), [2, 30, 0, 9], []
    for _ in range(2):
        with torch.no_grad():
            found = [vars(image) for image in model.detect(tiny.batch(counts)[0], 10)]
        results.append((*gradient(model, counts), found))
        take_gpu_branches(monkeypatch)
        monkeypatch.setattr(scratch, "_GPU_BYTES_PER_IMAGE", scratch_bytes)
    (loss, flat, found), (gpu_loss, gpu_flat, gpu_found) = results
    assert gpu_loss == pytest.approx(loss, rel=1e-5)
    assert (gpu_flat - flat).norm() < 1e-4 * flat.norm()
    torch.testing.assert_close(gpu_found, found, atol=1e-4, rtol=0)


@every_family
def test_frugal_mode_changes_neither_gradients_nor_detections(family):
    model, (images, _) = tiny.model(family), tiny.batch([20, 9])
    results = []
    for frugal in (False, True):
        model.set_frugal(frugal)
        with torch.no_grad():
            scores = model.detect(images, 30)[0].scores
        results.append((scores, gradient(model, [20, 9])[1]))
    assert len(results[0][0]) == 30
    torch.testing.assert_close(results[0], results[1], atol=1e-5, rtol=1e-3)


@every_family
def test_images_with_no_objects_give_every_parameter_a_finite_gradient(family, branches):
    loss, flat = gradient(tiny.model(family), [0, 0])
    assert loss > 0
    assert flat.isfinite().all()


@every_family
def test_no_detections_is_an_empty_prediction(family, branches):
    with torch.no_grad():
        (found,) = tiny.model(family, score_threshold=1.0).detect(tiny.batch([0])[0], 10)
    assert found.xyxy.shape == (0, 4)
    assert found.masks is None or len(found.masks) == 0


@every_family
def test_every_tensor_is_made_on_the_inputs_device(family, monkeypatch):
    """With "meta" as the default device, a tensor that would stay on the CPU cannot mix."""
    take_gpu_branches(monkeypatch)
    # batched_nms copies a constant from the default device, which is fine but not from "meta".
    monkeypatch.setattr(suppression, "batched_nms", lambda xyxy, own, _, iou: nms(xyxy, own, iou))
    model, (images, targets) = tiny.model(family), tiny.batch([3, 2])
    with torch.device("meta"):
        losses = model.losses(images, targets)
        with torch.no_grad():
            found = model.detect(images, 5)
    assert all(loss.isfinite() for loss in losses.values())
    assert found[0].scores.device.type == "cpu"


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        sizes = [leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        if not operation.is_view:
            self.elements = max([self.elements, *sizes])
        return result


@every_family
def test_no_tensor_grows_with_the_number_of_objects(family, branches, monkeypatch):
    monkeypatch.setattr(scratch, "_CPU_BYTES", 1 << 20)
    monkeypatch.setattr(scratch, "_GPU_BYTES_PER_IMAGE", 1 << 21)
    model, largest = tiny.model(family), []
    for objects in (100, 2000):
        images, targets = tiny.batch([objects], width=256, height=256)
        with LargestTensor() as seen:
            sum(model.losses(images, targets).values()).backward()
        largest.append(seen.elements)
    assert largest[1] <= max(largest[0], (1 << 21) // 4)  # Or no more than the scratch memory.


@pytest.mark.parametrize(
    "backbone", ["test_convnext", "test_efficientnet", "swin_tiny_patch4_window7_224"]
)
def test_other_timm_backbones_train(backbone):
    model = tiny.model(name=f"mask-rcnn-{backbone}")
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in model.modules())
    loss, flat = gradient(model, [2], width=160, height=96)
    assert loss > 0
    assert flat.isfinite().all()


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("mask-rcnn-test_vit", "strides 4, 8, 16 and 32"),
        ("mask-rcnn-r19", "Did you mean mask-rcnn-r1"),
    ],
)
def test_unusable_backbones_are_explained(name, cause):
    with pytest.raises(InputError, match=cause):
        tiny.model(name=name)


@pytest.mark.parametrize("most", [1, 5, 30, 200])
def test_a_long_row_is_ranked_in_pieces_with_the_same_result(most, monkeypatch):
    monkeypatch.setattr(boxes, "_RANKED_AT_ONCE", 16)
    scores = torch.randperm(300).view(3, 100).float()
    assert all(map(torch.equal, boxes.best(scores, most), scores.topk(min(most, 100))))


def test_what_lies_inside_a_crowd_is_not_background():
    candidates = torch.tensor([[0.0, 0, 10, 10], [8, 8, 40, 40], [1, 1, 9, 9]])
    crowds = PaddedBoxes(torch.tensor([[[0.0, 0, 0, 0]], [[0, 0, 20, 20]]]), (0, 1))
    kept = matching.ignore_crowds(torch.tensor([[-1, -1, 4]] * 2), candidates, crowds)
    assert kept.tolist() == [[-1, -1, 4], [matching.IGNORED, matching.BACKGROUND, 4]]


@pytest.mark.parametrize("at_once", [1, 30, 10**6])
def test_tensors_reach_the_host_whole_however_they_share_copies(at_once, monkeypatch):
    monkeypatch.setattr(host, "_NUMBERS_AT_ONCE", at_once)
    tensors = [torch.rand(shape) for shape in ((2, 3), (0, 4), (5, 7, 2), (1,), (4, 4))]
    fetched = host.fetch(iter(tensors))
    assert all(own.equal(torch.tensor(array)) for own, array in zip(tensors, fetched, strict=True))


@every_family
def test_weights_that_are_not_finite_show_in_the_losses_and_crash_nothing(family, branches):
    model, (images, targets) = tiny.model(family), tiny.batch([3, 0])
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.fill_(torch.nan)
        assert not sum(model.losses(images, targets).values()).isfinite()
        assert not any(len(found.scores) for found in model.detect(images, 5))


def test_a_frozen_norm_follows_the_statistics_that_are_loaded_into_it():
    torch.manual_seed(0)
    norm, stock, x = FrozenNorm(3), torch.nn.BatchNorm2d(3).eval(), torch.randn(2, 3, 4, 4)
    for _ in range(2):
        for tensor in (stock.weight, stock.bias, stock.running_mean, stock.running_var):
            tensor.data.uniform_(0.5, 2)
        norm.load_state_dict(stock.state_dict())
        torch.testing.assert_close(norm(x), stock(x))
        assert norm(x.bfloat16()).dtype == torch.bfloat16


def test_a_model_with_frozen_norms_is_built_and_run_in_inference_mode():
    with torch.inference_mode():
        (found,) = tiny.model(backbone_norm="frozen").detect(tiny.batch([0])[0], 5)
    assert len(found.scores) == 5
