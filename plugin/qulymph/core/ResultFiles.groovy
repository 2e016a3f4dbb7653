package qulymph.core

import groovy.transform.CompileStatic
import java.nio.file.Files
import java.nio.file.Path
import qupath.lib.images.ImageData

/** The files of the analysis that an image last imported: that of the full image, or that of a selection. */
@CompileStatic
class ResultFiles {
    final ImageData<?> image
    private final Path directory
    private Map cachedSummary

    /** `resultsDirectory` is that of `ImageSession.getResultsDirectory`. */
    ResultFiles(ImageData<?> image, Path resultsDirectory) {
        this.image = image
        List<Path> candidates = [resultsDirectory, resultsDirectory.resolve('selection')]
        if (!ResultImporter.hasAnalysisKey(image))
            candidates = candidates.reverse()
        Path existingDirectory = candidates.find { Files.exists(it.resolve('summary.json')) }
        directory = existingDirectory == null ? resultsDirectory : existingDirectory
    }

    /** Returns the path of `fileName`, or null if the file does not exist. */
    Path findFile(String fileName) {
        Path file = directory.resolve(fileName)
        Files.exists(file) ? file : null
    }

    /** Returns the cell types for which the user requested proposed regions. */
    List<String> getRegionTypes() {
        Map settings = (Map) ((Map) summary.made_by)?.settings
        (List<String>) settings?.region_types ?: new ArrayList<String>()
    }

    /** Returns the cell types that are counted in high-power fields, or null if the results have none. */
    List<String> getCountedTypes() { (List<String>) ((Map) summary.architecture)?.counted_types }

    /** Returns the content of summary.json, or an empty map if the image holds no results. */
    Map getSummary() {
        if (cachedSummary == null) {
            Path file = findFile('summary.json')
            cachedSummary = file != null && ResultImporter.hasResults(image) ? AnalysisResults.readJson(file) : [:]
        }
        cachedSummary
    }
}
