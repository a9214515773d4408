"""YOLO text labels, as Ultralytics and Darknet lay them out."""
