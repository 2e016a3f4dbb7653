"""Helpers that run a real QuPath, in this process through paquo or as a subprocess."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np

from qulymph.qupath.jvm import load_java_class

GROOVY_IMPORTS = """
import qupath.lib.images.*
import qupath.lib.images.servers.*
import qupath.lib.io.*
import qupath.lib.objects.*
import qupath.lib.objects.classes.*
import qupath.lib.objects.hierarchy.*
import qupath.lib.projects.*
import qupath.lib.regions.*
import qupath.lib.roi.*
import java.awt.image.BufferedImage
"""


def run_groovy(code, **variables):
    """Evaluate Groovy `code` with `variables` bound. Both they and the result pass through JSON."""
    shell = load_java_class("groovy.lang.GroovyShell")()
    gson = load_java_class("qupath.lib.io.GsonTools").getInstance()
    for name, value in variables.items():
        shell.setVariable(
            name, gson.fromJson(json.dumps(value, default=str), load_java_class("java.lang.Object"))
        )
    return json.loads(str(gson.toJson(shell.evaluate(GROOVY_IMPORTS + code))))


def create_project(directory, slides, view="it", arguments=(), rotation="NONE"):
    """Create a project of `slides`, and return the path of its project.qpproj.

    It makes the calls of QuPath's Add images dialog, which stores no metadata. `arguments` and
    `rotation` are the dialog's options. `view` is a Groovy expression that maps each slide's
    server, `it`, to the entry's server, as a user's script would.
    """
    directory.mkdir(parents=True)
    run_groovy(
        f"""
        import qupath.lib.gui.commands.ProjectImportImagesCommand
        def project = Projects.createProject(new File(directory), BufferedImage)
        def angle = RotatedImageServer.Rotation.valueOf("ROTATE_$rotation")
        slides.each {{ path ->
            ImageServers.getImageSupport(new File(path).toURI(), *arguments).builders.each {{ builder ->
                if (rotation != 'NONE')
                    builder = RotatedImageServer.getRotatedBuilder(builder, angle)
                if (isScripted)
                    builder = builder.build().with {{ {view} }}.builder
                def entry = ProjectImportImagesCommand.initializeEntry(project.addImage(builder), null, true, false)
                if (isScripted)
                    entry.imageName = new File(path).name
            }}
        }}
        project.syncChanges()
        0""",
        directory=directory,
        slides=slides,
        arguments=arguments,
        rotation=rotation,
        isScripted=view != "it",
    )
    return directory / "project.qpproj"


def run_in_image(project, code, index=0, save=False):
    """Evaluate Groovy `code` on entry `index`, read by QuPath itself, and return the result.

    `code` can use `project`, `entry`, `image`, `hierarchy` and `cells`, which is sorted by x.
    """
    return run_groovy(
        f"""
        def project = ProjectIO.loadProject(new File(path), BufferedImage)
        def entry = project.imageList[{index}]
        def image = entry.readImageData()
        def hierarchy = image.hierarchy
        def cells = hierarchy.detectionObjects.findAll {{ !it.tile }}.sort {{ it.ROI.centroidX }}
        def scriptResult = {{ {code} }}()
        if ({str(save).lower()}) {{ entry.saveImageData(image); project.syncChanges() }}
        scriptResult""",
        path=project,
    )


def read_cell_centres(project, index=0):
    """Return the (N, 2) centroids of the cell detections of entry `index`, in pixels."""
    return np.array(
        run_in_image(project, "cells.collect { [it.ROI.centroidX, it.ROI.centroidY] }", index)
    )


def run_script(project, script_path, *arguments):
    """Run a script with QuPath's headless `script` command, and return its stdout and stderr."""
    executable = Path(os.environ["PAQUO_QUPATH_DIR"], "bin", "QuPath")
    command = [executable, "script", "--project", project, "--save"]
    for argument in arguments:
        command += ["--args", argument]
    process = subprocess.run(
        [*command, script_path], capture_output=True, encoding="utf-8", check=True, timeout=300
    )
    return process.stdout + process.stderr


def write_script(directory, code):
    """Write Groovy `code` to a script that imports `Qulymph`, and return its path."""
    path = directory / "test_script.groovy"
    path.write_text("import qulymph.core.Qulymph\n" + code)
    return path
