import pytest

import qulymph


@pytest.fixture(scope="module")
def analysis(slide):
    """The analysis of a slide of four tiles, without a model."""
    with qulymph.open_slide(slide) as opened_slide:
        yield qulymph.Pipeline.load().analyse_slide(opened_slide)
