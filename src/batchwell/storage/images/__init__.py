"""Image decoders, chosen by content."""
