"""docs/operators.md says what the registries and the node test cases say."""

import onnx
import pytest
from operators_page import PAGE, node_case_section, registry_sections

STALE = "run: python tests/support/operators_page.py"


def test_the_page_lists_the_registries():
    assert PAGE.read_text("utf-8").startswith(registry_sections()), STALE


def test_the_page_counts_the_node_cases():
    page = PAGE.read_text("utf-8")
    if f"With onnx {onnx.__version__}," not in page:
        pytest.skip("the page counts the cases of another version of onnx")
    assert page.endswith(node_case_section()), STALE
