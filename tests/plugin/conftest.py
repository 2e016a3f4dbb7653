"""Fixtures that the tests of compartments and of the viewer's logic share."""

import shutil

import numpy as np
import pytest
from qupath_helpers import create_project

import qulymph
from qulymph.data.synthetic.layout import generate_follicle_layout
from qulymph.data.synthetic.rendering import render_node, save_slide


@pytest.fixture(scope="session")
def follicle_project_template(tmp_path_factory):
    """A project with one analysed synthetic node that has germinal centres."""
    directory = tmp_path_factory.mktemp("follicles")
    rng = np.random.default_rng(0)
    save_slide(directory / "node.tif", render_node(generate_follicle_layout(900, rng), rng))
    project = create_project(directory / "project", [directory / "node.tif"])
    (result,) = qulymph.annotate(project)
    assert len(result.summary["follicles"]) >= 2
    return project


@pytest.fixture
def follicle_project(follicle_project_template, tmp_path):
    """A copy of `follicle_project_template` that the test may modify."""
    directory = shutil.copytree(follicle_project_template.parent, tmp_path / "project")
    return directory / follicle_project_template.name
