"""Writes docs/operators.md from the registries: python tests/support/operators_page.py"""

import inspect
from collections import Counter, defaultdict
from pathlib import Path

import onnx
from node_cases import EXCLUSIONS, node_cases

from onnxcshap.frontend.registry import LOWERINGS
from onnxcshap.multipliers.registry import RULES
from onnxcshap.plumbing.plugins import load_builtins

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"

_TITLES = {"qonnx": "QONNX", "scikit_learn": "scikit-learn"}

_INTRODUCTION = """\
# Operators and rules

Each operator below is lowered to a few primitives, for opset 7 and later. The rules then apply to
the structure of those primitives, so an activation or a pool gets the same rule however it is
spelt. A standard operator that is not listed still works where all its inputs are constant.
Shapes, axes and other parameters must not depend on the data.

`onnxcshap inspect MODEL` lists what a model lacks, and [extending.md](extending.md) shows how to
add it. `python tests/support/operators_page.py` writes this page.
"""

_NODE_CASES = """\
## ONNX's node test cases

With onnx {version}, **{passed:,} of the {total:,} cases** for these operators pass at their own
tolerances. The count includes the short expansions of an operator into others. Each case runs with
its data inputs as variables, on the compiled CPU kernels; with only the first as a variable; and
with all inputs constant. `pytest tests/frontend/test_onnx_nodes.py` runs them. The others are
left out:
"""


def _summary(function):
    return " ".join((inspect.getdoc(function) or "").split("\n\n")[0].split())


def _table(headings, rows):
    lines = [headings, ["---"] * len(headings), *rows]
    cells = [[str(cell).replace("|", r"\|") for cell in line] for line in lines]
    return "".join(f"| {' | '.join(line)} |\n" for line in cells)


def _built_in(registry):
    """Without what tests and plug-ins have registered."""
    load_builtins()
    ours = ("onnxcshap.frontend.ops.", "onnxcshap.rules.")
    return sorted((key, f) for key, f in registry.items() if f.__module__.startswith(ours))


def _operators():
    families = defaultdict(lambda: defaultdict(list))
    for (domain, op_type), lowering in _built_in(LOWERINGS):
        if lowering.__module__.endswith("qonnx") and not domain.startswith("qonnx"):
            continue  # its note names the other domains
        name = ".".join(filter(None, [domain, op_type]))
        families[inspect.getmodule(lowering)][_summary(lowering)].append(f"`{name}`")
    for module in sorted(families, key=lambda module: module.__name__):
        name = module.__name__.rpartition(".")[2]
        title = _TITLES.get(name, name.replace("_", " ").capitalize())
        lines = [
            f"- {', '.join(names)}{note and ': ' + note}\n"
            for note, names in sorted(families[module].items())
        ]
        yield f"### {title}\n\n{_summary(module)}\n\n{''.join(lines)}"


def registry_sections():
    rules = [(method, f"`{step}`", _summary(rule)) for (method, step), rule in _built_in(RULES)]
    table = _table(["method", "step", "rule"], rules)
    return "\n".join([_INTRODUCTION, "## Rules\n", table, "## Operators\n", *_operators()])


def node_case_section():
    counts = Counter(case.exclusion for case in node_cases())
    rows = [(f"`{pattern}`", counts[pattern], why) for pattern, why in EXCLUSIONS.items()]
    text = _NODE_CASES.format(version=onnx.__version__, passed=counts[None], total=counts.total())
    return f"{text}\n{_table(['names', 'cases', 'reason'], rows)}"


if __name__ == "__main__":
    PAGE.write_text(f"{registry_sections()}\n{node_case_section()}", "utf-8")
