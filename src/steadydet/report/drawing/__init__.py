"""Draw labels and detections over images."""
