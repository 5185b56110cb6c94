"""CI does not run the benchmark, so this notices when a change to the product leaves a row unable to start."""

import importlib

import pytest

from bench.options import ROWS


@pytest.mark.parametrize("name", ROWS)
def test_a_row_can_be_loaded(name):
    assert callable(importlib.import_module(f"bench.rows.{name.replace('-', '_')}").run)
