"""The TensorFlow Object Detection API's `pipeline.config`, as our settings."""
