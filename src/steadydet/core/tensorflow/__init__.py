"""Read TensorFlow's checkpoints, frozen graphs and SavedModels, without running anything."""
