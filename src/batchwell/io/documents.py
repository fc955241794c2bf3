"""Parses YAML that comes with data, at a cost in proportion to its size."""

from __future__ import annotations

from typing import Any

from batchwell.errors import DataError

# Aliases may repeat parts of a document until it has this many values.
_MOST_VALUES = 1 << 20
_CHARACTERS_PER_VALUE = 64


def load_yaml(text: str | bytes, where: str) -> Any:
    """Return the plain values of one YAML document. Raise DataError if it is bad, or if its aliases explode."""
    import yaml

    sizes: dict[int, int] = {}

    def expanded_size(node: Any) -> int:
        if id(node) not in sizes:
            if isinstance(node, yaml.ScalarNode):
                return 1 + len(node.value) // _CHARACTERS_PER_VALUE
            children = node.value
            if isinstance(node, yaml.MappingNode):
                children = [child for pair in children for child in pair]
            sizes[id(node)] = 1 + sum(map(expanded_size, children))
        return sizes[id(node)]

    try:
        loader = yaml.SafeLoader(text)
        root = loader.get_single_node()
        if root is None:
            return None
        if expanded_size(root) <= max(_MOST_VALUES, len(text)):
            return loader.construct_document(root)
    except RecursionError:
        raise DataError(f"{where}: the YAML is nested too deeply, or an alias refers to itself. Flatten it.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise DataError(f"{where}: this is not valid YAML: {' '.join(str(error).split()):.300}. Correct it.") from None
    raise DataError(f"{where}: the YAML's aliases expand to over {_MOST_VALUES:,} values. Remove those not needed.")
