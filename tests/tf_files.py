"""Write TensorFlow's checkpoints and frozen graphs, of small networks with random weights."""

import google_crc32c
import numpy as np
import pipelines
import torch
from torch.nn import functional

from steadydet.core.classes import Category
from steadydet.core.tensorflow.table import masked_checksum
from steadydet.models.build import network_class
from steadydet.models.tensorflow.carrying import sources
from steadydet.models.tensorflow.description import configured_spec

SSD = """
  ssd {
    num_classes: 3
    image_resizer { fixed_shape_resizer { height: 64 width: 64 } }
    feature_extractor {
      type: "ssd_mobilenet_v1" depth_multiplier: 0.125
      conv_hyperparams { activation: RELU_6 batch_norm { scale: true } }
    }
    box_coder { faster_rcnn_box_coder {} }
    matcher { argmax_matcher { force_match_for_each_row: true } }
    box_predictor { convolutional_box_predictor { use_dropout: false } }
    anchor_generator { ssd_anchor_generator { num_layers: 3 aspect_ratios: [1, 2] } }
    post_processing { batch_non_max_suppression {} score_converter: SIGMOID }
    loss { classification_loss { weighted_sigmoid {} } }
  }
"""
LABEL_MAP = "".join(
    f"item {{ id: {n} name: '{name}' }}\n"
    for n, name in enumerate(["disc", "square", "triangle"], 1)
)


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, value):
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    value = value.encode() if isinstance(value, str) else value
    return varint(number << 3 | 2) + varint(len(value)) + value


def checksum(content):
    return masked_checksum(google_crc32c.value(content))


def shape_of(array):
    return b"".join(field(2, field(1, side)) for side in array.shape)


def table(rows):
    """One block of rows, and the block that says where it is."""

    def block(pairs):
        body = b"".join(b"\0" + varint(len(k)) + varint(len(v)) + k + v for k, v in pairs)
        body += bytes(4) + (1).to_bytes(4, "little") + b"\0"
        return body + checksum(body)

    data = block(sorted(rows.items()))
    index = block([(b"~", varint(0) + varint(len(data) - 5))])
    footer = (bytes(2) + varint(len(data)) + varint(len(index) - 5)).ljust(40, b"\0")
    return data + index + footer + (0xDB4775248B80FB57).to_bytes(8, "little")


def bundle(variables):
    """The bytes of an index and of its one shard."""
    rows, data = {b"": field(1, 1)}, b""
    for name, array in variables.items():
        content, kind = array.tobytes(), 1 if array.dtype == np.float32 else 9
        place = field(4, len(data)) + field(5, len(content))
        row = field(1, kind) + field(2, shape_of(array)) + place + b"\x35" + checksum(content)
        rows[name.encode()], data = row, data + content
    return table(rows), data


def write_checkpoint(prefix, variables):
    prefix.parent.mkdir(parents=True, exist_ok=True)
    for ending, content in zip((".index", ".data-00000-of-00001"), bundle(variables), strict=True):
        prefix.with_name(prefix.name + ending).write_bytes(content)
    return prefix


def node(name, operation, *more):
    return field(1, field(1, name) + field(2, operation) + b"".join(more))


def graph(variables):
    def constant(name, array):
        tensor = field(1, 1) + field(2, shape_of(array)) + field(4, array.tobytes())
        return node(name, "Const", field(5, field(1, "value") + field(2, field(8, tensor))))

    return b"".join(constant(*pair) for pair in variables.items() if pair[1].dtype == np.float32)


def training_folder(folder, model=SSD, step=1000, seed=0, **config):
    """Writes a config, a label map and a checkpoint. Returns the checkpoint's variables."""
    file = pipelines.pipeline(folder, model, **config)
    (folder / "label_map.pbtxt").write_text(LABEL_MAP)
    spec = configured_spec(folder / "any").changed(classes=[Category(n, None) for n in (1, 2, 3)])
    with torch.device("meta"):
        network = network_class(spec.parsed_name)(spec)
    rng, variables = np.random.default_rng(seed), {"global_step": np.array(step, np.int64)}
    for _, (name, shape, _) in sources(network):
        inputs = np.prod(shape[:2] if "depthwise_w" in name else shape[:-1])
        values = rng.normal(0, (1.5 / inputs) ** 0.5 if len(shape) > 1 else 0.1, shape)
        variables[name] = (values + name.endswith(("gamma", "variance"))).astype(np.float32)
    write_checkpoint(file.with_name(f"model.ckpt-{step}"), variables)
    return variables


def dense_paste(soft, xyxy, height, width):
    """TensorFlow samples a box's mask at every pixel, with zeros outside."""
    x0, y0, x1, y1 = np.divide(xyxy, [width, height] * 2)
    xs, ys = (
        (np.linspace(0, 1, width) - x0) / (x1 - x0),
        (np.linspace(0, 1, height) - y0) / (y1 - y0),
    )
    points = torch.tensor(np.stack(np.meshgrid(xs, ys), axis=2))[None] * 2 - 1
    values = functional.grid_sample(
        torch.tensor(soft).double()[None, None], points, align_corners=True
    )
    return ((values[0, 0] > 0.5) & (points[0].abs() <= 1).all(dim=2)).numpy()
