"""The tree is the architecture: docs/design.md lists it, and imports point down that list."""

import ast
import re

import tiny

PACKAGE = tiny.ROOT / "ignite_lm"
SOURCES = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
del SOURCES[PACKAGE.joinpath("__init__.py").relative_to(PACKAGE)]
LAYERS = re.findall(r"^\| `([\w/]+?)(?:/|\.py)` \|", (tiny.ROOT / "docs/design.md").read_text(), re.M)


def layer(path):
    """The innermost folder of the table that holds it."""
    own = f"{str(path).removesuffix('.py')}/"
    return max((name for name in LAYERS if own.startswith(f"{name}/")), key=len, default=own)


def test_the_manuals_table_matches_the_tree():
    assert sorted(LAYERS) == sorted({layer(path) for path in SOURCES})


def test_imports_point_down_the_table():
    upwards = []
    for path, tree in SOURCES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    package, *rest = f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".").split(".")
                    above = set(LAYERS[: LAYERS.index(layer(path))])
                    if package == "ignite_lm" and layer("/".join(rest)) in above:
                        upwards.append(f"{path} imports {'.'.join(rest)}")
    assert upwards == []


def test_private_names_of_other_objects_are_used_in_the_patches_alone():
    used = [
        f"{path}:{node.lineno} {node.attr}"
        for path, tree in SOURCES.items()
        for node in ast.walk(tree)
        if layer(path) != "models/patches"
        and isinstance(node, ast.Attribute)
        and re.fullmatch(r"_(?!_|asdict|replace|exit)\w+|grad_scale|found_inf", node.attr)
        and ast.unparse(node.value) not in ("self", "cls", "super()")
    ]
    assert used == []


def test_only_one_module_knows_the_versions_of_a_record():
    assert [str(path) for path, tree in SOURCES.items() if re.search("'rules'[],)]", ast.unparse(tree))] == [
        "store/migrate.py"
    ]
