"""Reads images with boxes around their objects: COCO, YOLO and Pascal VOC."""
