"""DETR and RT-DETR. Needs the `detr` extra."""
