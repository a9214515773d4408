"""Send a run's figures to TensorBoard, MLflow and Weights & Biases."""
