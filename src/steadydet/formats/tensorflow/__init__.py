"""Read TFRecords without TensorFlow."""
