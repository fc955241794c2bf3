"""Adds to the manual what lies in the code: the formats' options, and the examples."""

import re
import typing
from pathlib import Path

from mkdocs.structure.files import File

from batchwell.formats.api import declared_options
from batchwell.formats.registry import formats, load

EXAMPLES = Path(__file__).parent.parent / "examples"
WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
CONTAINERS = {"Sequence": "a list", "Iterable": "a list", "Mapping": "a mapping", "PathLike": "a path"}


def _spelt(kind):
    if typing.get_origin(kind) is typing.Literal:
        return ", ".join(f"`{choice}`" for choice in typing.get_args(kind))
    return WORDS.get(kind) or CONTAINERS.get(kind.__name__, f"`{kind.__name__}`")


def _options():
    """Return a table with a line for each declaration, and the formats that share it."""
    takers = {}
    for format_name, entry in formats().items():
        for name, declared in declared_options(load(entry).Options).items():
            takers.setdefault((name, declared), []).append(f"`{format_name}`")
    lines = ["| option | formats | value | meaning |", "|---|---|---|---|"]
    for (name, declared), own in sorted(takers.items(), key=lambda item: item[0][0]):
        values = "; ".join(dict.fromkeys(map(_spelt, declared.kinds)))
        lines.append(f"| `{name}` | {', '.join(own)} | {values} | {declared.help} |")
    return "\n".join(lines)


def on_files(files, config):
    for script in sorted(EXAMPLES.glob("*.py")):
        content = f"# {script.name}\n\n```python\n{script.read_text(encoding='utf-8')}```\n"
        files.append(File.generated(config, f"examples/{script.stem}.md", content=content))
    return files


def on_page_markdown(markdown, **_):
    # In the repository these links lead to the scripts, and on the site to their pages.
    markdown = re.sub(r"\]\(\.\./((?:\.\./)*examples/\w+)\.py\)", r"](\1.md)", markdown)
    return markdown.replace("<!-- options -->", _options())
