package qulymph.core

import com.google.gson.JsonParseException
import java.nio.file.Files
import java.nio.file.Path
import qupath.lib.projects.Project
import qupath.lib.projects.ProjectImageEntry

/** How far a project has been set up. It is read from the files of storage/settings.py, without starting Python. */
class ProjectState {
    int imageCount
    /** The number of distinct diagnoses. */
    int diagnosisCount
    /** Null if the project has no readable model. */
    String modelKey
    boolean hasSubtypeModel
    boolean hasCellClassifier
    boolean hasEvaluation
    /** Whether the correction store has changed since the project's model last did. */
    boolean hasNewCorrections

    /** Reads the state of `project`. */
    static ProjectState read(Project<?> project) {
        Path stateDirectory = project.getPath().resolveSibling('qulymph')
        Path settingsFile = stateDirectory.resolve('settings.json')
        String modelPath = readOptionalJson(settingsFile).model
        Map model = modelPath ? readOptionalJson(project.getPath().resolveSibling("$modelPath/model.json")) : [:]
        long settingsMillis = settingsFile.toFile().lastModified()
        new ProjectState(
                imageCount: project.getImageList().size(),
                diagnosisCount: project.getImageList().collect { readDiagnosis(it) }.findAll().toSet().size(),
                modelKey: model.key,
                hasSubtypeModel: model.card?.method ? true : false,
                hasCellClassifier: model.card?.lessons ? true : false,
                hasEvaluation: !listFiles(stateDirectory.resolve('evaluations')).isEmpty(),
                hasNewCorrections: listFiles(stateDirectory.resolve('corrections')).any {
                    it.lastModified() > settingsMillis
                })
    }

    private static String readDiagnosis(ProjectImageEntry<?> entry) {
        entry.getMetadata().find { it.key.trim().equalsIgnoreCase('diagnosis') }?.value?.toString()?.trim()?.toLowerCase()
    }

    /** A file that is damaged counts as absent; the next command names the damage. */
    private static Map readOptionalJson(Path file) {
        try {
            return Files.exists(file) ? AnalysisResults.readJson(file) ?: [:] : [:]
        } catch (IOException | JsonParseException ignored) {
            return [:]
        }
    }

    /** Temporary files start with a dot. */
    private static List<File> listFiles(Path directory) {
        directory.toFile().listFiles()?.findAll { !it.name.startsWith('.') } ?: []
    }
}
