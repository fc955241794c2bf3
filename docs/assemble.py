"""Copies the manual to build/docs for Zensical, and adds the formats' options and a page for each example."""

import re
import shutil
import typing
from pathlib import Path

from batchwell.formats.api import declared_options
from batchwell.formats.registry import formats, load

ROOT = Path(__file__).parent.parent
PAGES = ROOT / "build/docs"
WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
CONTAINERS = {"Sequence": "a list", "Iterable": "a list", "Mapping": "a mapping", "PathLike": "a path"}


def _describe_type(kind):
    if typing.get_origin(kind) is typing.Literal:
        return ", ".join(f"`{choice!r}`" for choice in typing.get_args(kind))
    return WORDS.get(kind) or CONTAINERS.get(kind.__name__, f"`{kind.__name__}`")


def _describe_formats(names):
    """List the formats, or those that are left out if they are fewer."""
    others = [name for name in formats() if name not in names]
    if len(others) < len(names):
        return f"all but {_describe_formats(others)}" if others else "all"
    return ", ".join(f"`{name}`" for name in names)


def _options_table():
    """Return a table with a line for each declaration, and the formats that share it."""
    takers = {}
    for format_name, entry in formats().items():
        for name, declared in declared_options(load(entry).Options).items():
            takers.setdefault((name, declared), []).append(format_name)
    lines = ["| option | value | meaning | formats |", "|---|---|---|---|"]
    for (name, declared), format_names in sorted(takers.items(), key=lambda item: item[0][0]):
        values = "; ".join(dict.fromkeys(map(_describe_type, declared.kinds)))
        lines.append(f"| `{name}` | {values} | {declared.help} | {_describe_formats(format_names)} |")
    return "\n".join(lines)


def main():
    shutil.rmtree(PAGES, ignore_errors=True)
    shutil.copytree(ROOT / "docs", PAGES, ignore=shutil.ignore_patterns("*.py", "__pycache__"))
    options = _options_table()
    for page in PAGES.rglob("*.md"):
        # In the repository these links lead to the scripts, and on the site to their pages.
        text = re.sub(r"\]\(\.\./((?:\.\./)*examples/\w+)\.py\)", r"](\1.md)", page.read_text(encoding="utf-8"))
        page.write_text(text.replace("<!-- options -->", options), encoding="utf-8")

    (PAGES / "examples").mkdir()
    for script in (ROOT / "examples").glob("*.py"):
        text = f"# {script.name}\n\n```python\n{script.read_text(encoding='utf-8')}```\n"
        (PAGES / "examples" / f"{script.stem}.md").write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
