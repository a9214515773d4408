"""RF-DETR and RF-DETR-Seg, on the layers of transformers."""
