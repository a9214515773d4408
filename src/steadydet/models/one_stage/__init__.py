"""RetinaNet, FCOS and SSD."""
