"""Fails unless dependencies point one way. Usage: layers.py [ROOT]"""

import ast
import graphlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# Each layer, with the public headers that belong to it. A layer may use those before it.
LAYERS = {
    "kernels": "",
    "layout": "rows",
    "device": "adamw counts device_kernels error fingerprint precision",
    "comm": "attempt process_group settings traffic",
    "autograd": "",
    "step": "parameter_store reduction_tree unit_options",
    "unit": "",
    "reduce": "plan",
    "schedule": "engine step unit",
    "optim": "clipping muon",
    "losses": "expert_losses step_loss",
    "parity": "comparison gradient_dump ledger_lines",
    "libtorch": "isoshard job launch ledger optimizer wrapped",
    "bindings": "",
}
FORBIDDEN = {
    "parity": {"comm", "autograd", "step", "unit", "reduce", "schedule", "optim", "losses"},
    "bindings": {"libtorch"},
}
WITHOUT_TORCH = {"kernels", "layout"}
# The folders of python/isoshard/. Each may import those before it.
PYTHON_LAYERS = [
    "_torch",
    *(f"_wrap/{part}" for part in ("parameters", "precision", "runtime", "shards", "api")),
    *("_training", "_checkpoints", "_switch", "_tools/hardware.py"),
    *(f"_tools/{part}" for part in ("pretrained", "parity", "ledger", "check", "cli")),
]
HEADER_LAYERS = {f"{name}.h": layer for layer, names in LAYERS.items() for name in names.split()}


def layer_of(path: str) -> str | None:
    """For a path as it is written in an include."""
    folder, _, rest = path.partition("/")
    return HEADER_LAYERS.get(rest) if folder == "isoshard" else folder if folder in LAYERS else None


def cpp_faults(root: Path) -> Iterator[str]:
    order = list(LAYERS)
    for top in (root / "src", root / "include"):
        for file in sorted([*top.rglob("*.h"), *top.rglob("*.cc")]):
            name, text = file.relative_to(root), file.read_text()
            if (layer := layer_of(file.relative_to(top).as_posix())) is None:
                yield f"{name} is in no layer. Give it one in .ci/layers.py."
                continue
            if layer in WITHOUT_TORCH and re.search(r"#include <(ATen|c10|torch)/", text):
                yield f"{name} includes torch, which {layer} must do without."
            for included in re.findall(r'#include "(.+/.+)"', text):
                used = layer_of(included)
                if used is None or order.index(used) > order.index(layer) or used in FORBIDDEN.get(layer, ()):
                    yield f"{name} includes {included}, which {layer} must not use."
                elif (top.name == "include" or layer == "bindings") and not included.startswith("isoshard/"):
                    yield f"{name} includes {included}, which is not public."


def python_layer_of(path: Path) -> int | None:
    layers = (index for index, name in enumerate(PYTHON_LAYERS) if path.is_relative_to(f"python/isoshard/{name}"))
    return next(layers, None)


def python_faults(root: Path) -> Iterator[str]:
    uses: dict[Path, set[Path]] = {}
    for file in sorted((root / "python").rglob("*.py")):
        text, name = file.read_text(), file.relative_to(root)
        if file.parts[-2:] != ("_torch", "internals.py") and (
            private := re.search(r"\btorch(\.\w+)*\._[a-zA-Z]\w*", text)
        ):
            yield f"{name} uses {private[0]}. Private torch names belong in _torch/internals.py."
        uses[name] = set()
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.ImportFrom) and node.level:
                base = name.parents[node.level - 1].joinpath(*(node.module or "").split("."))
                named = [base / alias.name for alias in node.names]
                inner = [each for each in named if (root / each).is_dir() or (root / each).with_suffix(".py").exists()]
                for module in inner or [base] * bool(node.module):
                    uses[name].add(module / "__init__.py" if (root / module).is_dir() else module.with_suffix(".py"))
        if name.parts[1] != "isoshard" or name.parent.name == "isoshard":
            continue
        if (layer := python_layer_of(name)) is None:
            yield from [f"{name} is in no layer. Give it one in .ci/layers.py."] if uses[name] else []
            continue
        for used in sorted(uses[name]):
            if (python_layer_of(used) or 0) > layer:
                yield f"{name} imports {used}, which {PYTHON_LAYERS[layer]} must not use."
    try:
        graphlib.TopologicalSorter(uses).prepare()
    except graphlib.CycleError as cycle:
        yield f"These import each other in a ring: {', '.join(map(str, cycle.args[1]))}."


if __name__ == "__main__":
    tree = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).resolve().parents[1]
    sys.exit("\n".join([*cpp_faults(tree), *python_faults(tree)]) or None)
