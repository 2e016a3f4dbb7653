"""Patch graphs and cohorts as torch datasets."""

import pickle

import numpy as np
import pytest
import torch
from torch_geometric.loader import DataLoader

import qulymph


def test_patch_graphs_hold_every_cell_and_only_short_edges(analysis):
    graphs = qulymph.PatchGraphs(analysis)
    (batch,) = DataLoader(graphs, batch_size=len(graphs))
    centres_um = analysis.load_cells().centres_um
    assert batch.validate()
    assert batch.is_undirected()
    np.testing.assert_allclose(np.sort(batch.pos, 0), np.sort(centres_um, 0), atol=1e-3)
    assert torch.equal(batch.x[:, :-4].argmax(1), batch.cell_type)
    assert torch.equal(batch.coordinates[batch.batch], (batch.pos // 133).long())
    sources, targets = batch.pos[batch.edge_index]
    assert 15.5 < (sources - targets).norm(dim=1).max() < 15.601
    assert torch.equal(graphs[-1].pos, list(graphs)[-1].pos)


def test_cohort_dataset_has_labels_groups_and_aligned_patches(model, tmp_path):
    rows = [
        f"{model.parent}/slides/case-0{number}.tif,{diagnosis},{case}"
        for number, diagnosis, case in [(1, "b", "x"), (2, "a", "y"), (4, "b", "x")]
    ]
    (tmp_path / "cohort.csv").write_text("\n".join(["file,diagnosis,case", *rows]))
    with qulymph.build_dataset(tmp_path / "cohort.csv") as bags:
        dataset = pickle.loads(pickle.dumps(qulymph.CohortDataset(bags, include_graphs=True)))
        items = list(torch.utils.data.DataLoader(dataset, batch_size=None))
    assert [dataset.classes[item["label"]] for item in items] == ["b", "a", "b"]
    assert dataset.groups[0] == dataset.groups[2] != dataset.groups[1]
    for item in items:
        assert torch.equal(item["graphs"].embedding, item["embeddings"])
        assert torch.equal(item["graphs"].coordinates, item["coordinates"])
    with pytest.raises(qulymph.QulymphError, match="closed"):
        dataset[0]
