#!/usr/bin/env python3
"""Generates the reference tables of the manual, and checks its relative links and anchors.

The config tables come from config/schema.json, and the metrics table from the Rust source, because
/metrics omits a labelled metric until its first use.
"""

import argparse
import json
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Schema = dict[str, Any]

ROOT = Path(__file__).resolve().parent.parent
SCHEMA_FILE = ROOT / "config/schema.json"
METRICS_FILE = ROOT / "src/telemetry/metrics.rs"
CONFIG_PAGE = ROOT / "docs/config.md"
METRICS_PAGE = ROOT / "docs/monitoring.md"

GENERATED_BLOCK = re.compile(r"(<!-- generated: (\S+) -->\n).*?(<!-- end generated -->)", re.DOTALL)
DEFAULT_SENTENCE = re.compile(r" (?:Default: (.+)|Required)\.$")
METRIC_DEFINITION = re.compile(r'([\w:]+)\(\s*"([a-z0-9_]+)",\s*"([^"]*)"(?:,\s*&\[([^\]]*)\])?')
TOP_LEVEL = "top-level"
TYPE_NAMES = {"duration": "duration", "size": "size", "file": "path", "name": "name"}


@dataclass(frozen=True)
class ConfigKey:
    path: str
    schema: Schema


def resolve_reference(schema: Schema, root: Schema) -> Schema:
    """Merges the target of `$ref` into `schema`. The name of a scalar definition becomes its `title`."""
    if "$ref" not in schema:
        return schema
    target = root
    steps = schema["$ref"].split("/")[1:]
    for step in steps:
        target = target[step]
    if steps[-1] in TYPE_NAMES:
        # The description of the type must not pass for a description of the key.
        target = target | {"title": TYPE_NAMES[steps[-1]], "description": ""}
    return resolve_reference(target, root) | {key: value for key, value in schema.items() if key != "$ref"}


def list_config_keys(schema: Schema, root: Schema, prefix: str = "") -> Iterator[ConfigKey]:
    """Yields every key below `schema`. Array indexes and user-chosen table names are not in the path."""
    for name, child in schema.get("properties", {}).items():
        key = ConfigKey(prefix + name, resolve_reference(child, root))
        yield key
        # A realm has the keys of [session], which are listed once.
        if key.path != "realms":
            yield from list_config_keys(key.schema, root, f"{key.path}.")
    # The second alternative of an `anyOf` may be an array of the first, with the same keys.
    alternatives = [child for child in schema.get("anyOf", []) if child.get("type") != "array"]
    for child in [*alternatives, schema.get("items"), schema.get("additionalProperties")]:
        if child:
            yield from list_config_keys(resolve_reference(child, root), root, prefix)


def format_type(schema: Schema, root: Schema) -> str:
    schema = resolve_reference(schema, root)
    if "title" in schema:
        return str(schema["title"])
    if "enum" in schema:
        return ", ".join(f"`{json.dumps(choice)}`" for choice in schema["enum"])
    if "anyOf" in schema:
        arrays = [child for child in schema["anyOf"] if child.get("type") == "array"]
        return " or ".join(format_type(child, root) for child in arrays or schema["anyOf"])
    if schema["type"] == "array":
        return f"list of {format_type(schema['items'], root)}"
    if "maximum" in schema:
        return f"{schema['type']}, {schema['minimum']:,} to {schema['maximum']:,}"
    return "table" if schema["type"] == "object" else str(schema["type"])


def check_description(key: ConfigKey, keys: list[ConfigKey]) -> Iterator[str]:
    description = key.schema.get("description", "")
    default = DEFAULT_SENTENCE.search(description)
    has_children = any(other.path.startswith(f"{key.path}.") for other in keys)
    if not description:
        yield "has no description"
    elif "default" in key.schema:
        expected = f"`{json.dumps(key.schema['default'])}`"
        if not default or default[1] != expected:
            yield f'needs a description that ends with "Default: {expected}."'
    elif not default and not has_children:
        yield 'needs a description that ends with "Default: VALUE." or "Required."'


def format_table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |\n" for line in lines)


def build_config_blocks(block_names: list[str], errors: list[str]) -> dict[str, str]:
    """Returns the Markdown of each block. A key goes into the block named after its closest ancestor."""
    root = json.loads(SCHEMA_FILE.read_text())
    keys = list(list_config_keys(root, root))
    introductions = dict.fromkeys(block_names, "")
    rows: dict[str, list[list[str]]] = {name: [] for name in [TOP_LEVEL, *block_names]}
    for key in keys:
        errors.extend(f"config key {key.path} {error}" for error in check_description(key, keys))
        description = key.schema.get("description", "")
        if key.path in block_names:
            introductions[key.path] = f"{description}\n\n"
            continue
        ancestors = [name for name in block_names if key.path.startswith(f"{name}.")]
        block_name = max(ancestors, key=len, default=TOP_LEVEL)
        default = DEFAULT_SENTENCE.search(description)
        rows[block_name].append(
            [
                f"`{key.path.removeprefix(f'{block_name}.')}`",
                format_type(key.schema, root),
                (default[1] or "required") if default else "see its keys",
                DEFAULT_SENTENCE.sub("", description),
            ]
        )
    errors.extend(f"config block {name} matches no key" for name in block_names if not rows[name])
    header = ["Key", "Type", "Default", "Description"]
    return {name: introductions[name] + format_table(header, rows[name]) for name in block_names}


def find_shared_labels(source: str, constructor: str) -> str:
    """Returns the label list of a metric whose definition has none beside its help string."""
    if constructor.startswith("Histogram"):
        pattern = r"HistogramVec::new\([^;]*?&\[([^\]]*)\]"
    else:
        pattern = rf"let {re.escape(constructor)} =[^;]*?&\[([^\]]*)\]"
    match = re.search(pattern, source)
    return match[1] if match else ""


def build_metrics_table(errors: list[str]) -> str:
    source = METRICS_FILE.read_text()
    rows = []
    for constructor, name, description, labels in METRIC_DEFINITION.findall(source):
        if not description.strip():
            errors.append(f"metric {name} has no description")
        # Prometheus's naming convention gives `_total` to counters and to no other type.
        metric_type = "counter" if name.endswith("_total") else "gauge"
        label_names = re.findall(r'"(\w+)"', labels or find_shared_labels(source, constructor))
        rows.append(
            [
                f"`sessiongate_{name}`",
                "histogram" if constructor.startswith("Histogram") else metric_type,
                ", ".join(f"`{label}`" for label in label_names) or "none",
                description,
            ]
        )
    if not rows:
        errors.append(f"no metric definition found in {METRICS_FILE.relative_to(ROOT)}")
    return format_table(["Metric", "Type", "Labels", "Description"], sorted(rows))


def update_page(page: Path, blocks: dict[str, str], is_check: bool, errors: list[str]) -> None:
    old_text = page.read_text()
    new_text = GENERATED_BLOCK.sub(lambda match: f"{match[1]}\n{blocks[match[2]]}\n{match[3]}", old_text)
    for name in blocks.keys() - list_block_names(page):
        errors.append(f"{page.relative_to(ROOT)} has no generated block named {name}")
    if new_text != old_text and is_check:
        errors.append(f"{page.relative_to(ROOT)} is stale; run docs/generate.py")
    elif new_text != old_text:
        page.write_text(new_text)


def list_block_names(page: Path) -> list[str]:
    return [match[2] for match in GENERATED_BLOCK.finditer(page.read_text())]


def read_prose(page: Path) -> str:
    """Returns the page without its fenced code blocks."""
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def list_anchors(page: Path) -> set[str]:
    """Returns the anchors that GitHub derives from the page's headings."""
    anchors: set[str] = set()
    for heading in re.findall(r"^#+ (.+)$", read_prose(page), flags=re.MULTILINE):
        anchor = slug = re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
        duplicate_count = 0
        while anchor in anchors:
            duplicate_count += 1
            anchor = f"{slug}-{duplicate_count}"
        anchors.add(anchor)
    return anchors


def check_links(page: Path) -> Iterator[str]:
    prose = re.sub(r"`[^`]*`", "", read_prose(page))
    for link in re.findall(r"\]\((?![a-z]+:)([^)\s]+)", prose):
        path, _, anchor = link.partition("#")
        target = (page.parent / path).resolve() if path else page
        if not target.exists():
            yield f"{page.relative_to(ROOT)}: the target of link {link} does not exist"
        elif anchor and target.suffix == ".md" and anchor not in list_anchors(target):
            yield f"{page.relative_to(ROOT)}: no heading matches the anchor of link {link}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if a table is stale")
    is_check = parser.parse_args().check
    errors: list[str] = []
    config_blocks = build_config_blocks([TOP_LEVEL, *list_block_names(CONFIG_PAGE)], errors)
    update_page(CONFIG_PAGE, config_blocks, is_check, errors)
    update_page(METRICS_PAGE, {"metrics": build_metrics_table(errors)}, is_check, errors)
    for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]):
        errors.extend(check_links(page))
    for error in errors:
        print(error, file=sys.stderr)
    return 1 if errors else 0


if __name__ == "__main__":
    sys.exit(main())
