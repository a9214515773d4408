"""Boxes, masks, image sizes and tiles."""
