"""The rules by which `open` finds samples, fields and splits, whatever the format. The manual states them."""
