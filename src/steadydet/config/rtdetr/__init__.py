"""RT-DETR's YAML, v1 and v2, as our settings."""
