"""The size limit of the cache."""

import os
import time

from factories import run_command

import qulymph
from qulymph.data.synthetic.rendering import save_slide


def test_cache_evicts_least_recently_used_items_except_those_in_use(pixels, tmp_path, monkeypatch):
    monkeypatch.setenv("QULYMPH_HOME", str(tmp_path / "home"))
    item_directories = []
    for index in range(4):
        slide_path = tmp_path / f"{index}.tif"
        save_slide(slide_path, pixels[300 + index : 600, 300:600])
        qulymph.annotate(slide_path, out=tmp_path / "out")
        item_directories += set(tmp_path.glob("home/cache/analyses/*")) - set(item_directories)
    for directory, idle_hours in zip(item_directories[:3], (2, 3, 1), strict=True):
        last_use_time = time.time() - 3600 * idle_hours
        os.utime(directory, (last_use_time, last_use_time))

    usage = qulymph.cache(limit_gb=0.9 * qulymph.cache().gigabytes["analyses"])
    assert [directory.exists() for directory in item_directories] == [True, False, True, True]
    assert usage.items["analyses"] == 3
    assert qulymph.cache(limit_gb=0).items["analyses"] == 1
    assert "analyses: 0" in run_command("cache", "--clear").stdout
    assert qulymph.annotate(tmp_path / "0.tif", out=tmp_path / "out")[0].skipped
