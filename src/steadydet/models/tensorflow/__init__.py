"""The networks of the TensorFlow Object Detection API, and carrying their weights over."""
