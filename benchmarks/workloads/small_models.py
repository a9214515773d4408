"""Options for models that are small enough to train for many steps on a CPU."""


def _rcnn_options(**settings):
    return [f"--set=rcnn.{key}={value}" for key, value in settings.items()]


# ResNet-18 with the demo's narrow heads.
NARROW_R18 = ["--model", "mask-rcnn-r18"]
NARROW_R18 += _rcnn_options(
    channels=64, box_features=256, anchor_size=16, rois=32, train_proposals=200, proposals=64
)

# timm's test backbone from random weights. It learns generated shapes in a few hundred steps.
TINY_RCNN = ["--model", "mask-rcnn-test_resnet", "--weights", "none"]
TINY_RCNN += _rcnn_options(channels=16, box_features=32, rois=32, anchor_size=8, proposals=32)
