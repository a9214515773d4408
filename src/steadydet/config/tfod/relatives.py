"""For each of TensorFlow's feature extractors, the same network in timm, or a near relative."""

import re
from typing import NamedTuple

_BACKBONES = (  # A pattern of extractor types, our backbone, and whether the two are equal.
    (r"inception_resnet_v2", "inception_resnet_v2", True),
    (r"inception_v3", "inception_v3", True),
    (r"inception_v2", "inception_v3", False),
    (r"resnet_v2_(50|101)", r"r\1", False),
    (r"resnet(?:_v1_)?(18|34|50|101|152)", r"r\1", True),
    (r"mobilenet_v([12])", r"mobilenetv\1", True),
    (r"mobilenet_v3_small", "mobilenetv3_small_100", True),
    (r"mobilenet_v3_large", "mobilenetv3", True),
    (r"edgetpu", "efficientnet_es", False),
    (r"mobiledet|spaghettinet", "mobilenetv3", False),
    (r"efficientnet-b([0-7])", r"tf_efficientnet_b\1", True),
    (r"pnas", "pnasnet5large", True),
    (r"_nas", "nasnetalarge", True),
    (r"hourglass_(?:52|104)", "r101", False),
    (r"hourglass", "r18", False),
)
_NECKS = {
    "bifpn": "an FPN stands in for BiFPN",
    "mnasfpn": "an FPN stands in for MnasFPN",
    "_ppn": "SSD's own maps stand in for the pooling pyramid",
}


class Relative(NamedTuple):
    backbone: str
    differences: list[str]

    @property
    def is_resnet(self) -> bool:
        return bool(re.fullmatch(r"r\d+", self.backbone))


def nearest_relative(extractor: str) -> Relative | None:
    for pattern, name, same in _BACKBONES:
        if match := re.search(pattern, extractor):
            backbone = match.expand(name)
            differences = [] if same else [f"{backbone} stands in for {match[0]}"]
            differences += [note for neck, note in _NECKS.items() if neck in extractor]
            return Relative(backbone, differences)
    return None
