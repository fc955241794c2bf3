"""Reads images with boxes around their objects: COCO JSON and YOLO folders."""
