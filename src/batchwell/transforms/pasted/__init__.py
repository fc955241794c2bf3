"""Accepts torchvision's transforms as they are: those that are known become kernels, and the others are called."""
