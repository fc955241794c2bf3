"""Reads images with boxes around their objects: COCO, YOLO and Pascal VOC.

`coco`, `yolo` and `voc` each parse their annotations into `objects.Objects`, which `objects` checks and makes a table
of. `folders` and `label_files` find the splits and files of an export. The package imports `formats.columns`,
`formats.layout` and the core, but no other format.
"""
