"""The Object Detection API's losses for a checkpoint, as JSON. Runs under TensorFlow 1 or 2.

usage: tensorflow_losses.py FOLDER BATCH.npz
"""

import json
import sys

import numpy as np
import tensorflow as tf
from object_detection.builders import model_builder
from object_detection.utils import config_util

folder, batch = sys.argv[1], np.load(sys.argv[2])
config = config_util.get_configs_from_pipeline_file(folder + "/pipeline.config")["model"]
model, checkpoint = (
    model_builder.build(config, is_training=True),
    tf.train.latest_checkpoint(folder),
)
if tf.executing_eagerly():
    tf.train.Checkpoint(model=model).restore(checkpoint).expect_partial()
truth = [list(map(tf.constant, batch[key])) for key in ("boxes", "classes", "masks")]
model.provide_groundtruth(*truth[: 3 if config.faster_rcnn.number_of_stages == 3 else 2])
pixels, sizes = model.preprocess(tf.constant(batch["pixels"], tf.float32))
losses = model.loss(model.predict(pixels, sizes), sizes)
if not tf.executing_eagerly():
    with tf.compat.v1.Session() as session:
        tf.compat.v1.train.Saver().restore(session, checkpoint)
        losses = session.run(losses)
print(json.dumps({name: float(value) for name, value in losses.items()}))
