"""The options of the command line."""

import subprocess
import sys

import pytest
from factories import run_command

from qulymph.cells.segmenters.registry import SEGMENTERS
from qulymph.features.encoders.registry import ENCODERS
from qulymph.subtyping.methods import METHODS


@pytest.mark.parametrize("command", ["train", "evaluate"])
def test_help_lists_every_registered_choice(command):
    # Whitespace is removed because click wraps lines at hyphens.
    help_text = "".join(run_command(command, "--help").stdout.split())
    assert [name for name in (*METHODS, *ENCODERS, *SEGMENTERS) if name not in help_text] == []


def test_command_line_imports_no_numerical_library():
    code = "import sys, qulymph.cli.main; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"numpy", "torch"}.isdisjoint(modules)
