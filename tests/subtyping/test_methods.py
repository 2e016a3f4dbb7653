import subprocess
import sys

from qulymph.subtyping.methods import METHODS, PAPER_METHODS


def test_every_paper_method_is_registered():
    assert set(PAPER_METHODS) <= set(METHODS)


def test_registries_are_imported_without_torch_or_numpy():
    script = (
        "import sys, qulymph.subtyping.methods, qulymph.features.encoders.registry;"
        "print(sorted({'torch', 'numpy'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
