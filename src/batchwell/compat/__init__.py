"""Drop-in classes with the signatures of the loaders that Batchwell replaces, a module for each.

Their names and arguments mirror the originals, and so do not follow the style of the rest. This is the top layer:
it may import any package but `cli`, and nothing imports it.
"""
