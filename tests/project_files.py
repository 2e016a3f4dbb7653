"""Builders of project.qpproj in QuPath's format, for tests that run without QuPath."""

import json


def create_builder(uri, provider="openslide.OpenslideServerBuilder", arguments=()):
    """Return a server builder as the Add images dialog stores it."""
    return {
        "builderType": "uri",
        "providerClassName": f"qupath.lib.images.servers.{provider}",
        "uri": uri,
        "args": list(arguments),
    }


def create_metadata(width, height, mpp=0.5):
    """Return the fields that QuPath adds to a server builder when it opens the image."""
    pixel_size = {"value": mpp, "unit": "µm"}
    calibration = {"pixelWidth": pixel_size, "pixelHeight": pixel_size}
    return {"metadata": {"width": width, "height": height, "pixelCalibration": calibration}}


def write_project(directory, builders, uri=None, metadata=None):
    """Write a project with one entry per builder, and return the path of its project.qpproj.

    `uri` is where QuPath last saved the project; `metadata` has one dictionary per entry.
    """
    path = directory / "project.qpproj"
    images = [
        {
            "entryID": entry_id,
            "imageName": f"image {entry_id}",
            "serverBuilder": builder,
            "metadata": metadata[entry_id - 1] if metadata else {},
        }
        for entry_id, builder in enumerate(builders, 1)
    ]
    directory.mkdir(exist_ok=True)
    header = {"version": "0.7.0", "createTimestamp": 0, "modifyTimestamp": 0, "lastID": len(images)}
    path.write_text(json.dumps(header | {"uri": uri or path.as_uri(), "images": images}))
    return path
