"""Accepts torchvision's and timm's transforms as they are: known steps become kernels, and the others are called.

`outline` flattens a pipeline, and follows the form (PIL image, array or tensor) in which each step gets its image.
`known`, `timm_steps` and `policies` find our transform for a step, `calling` runs a step that has none, and `steps`
joins the two. Other modules import `known`, `calling` and `steps` only on first use, since those import torchvision.
"""
