package qulymph.core

import java.nio.file.Files
import java.nio.file.Path
import org.slf4j.LoggerFactory
import qupath.lib.images.ImageData
import qupath.lib.objects.PathObject
import qupath.lib.projects.ProjectImageEntry
import qupath.lib.scripting.QP

/** The script API. Each method acts on the script's current image and project. */
class Qulymph {
    private static final List<String> ANALYSIS_OPTIONS =
            ['selection', 'model', 'existingNuclei', 'editable', 'redo', 'restoreDeleted', 'regionsFor']
    private static final List<String> RETRAINING_OPTIONS = ['recall', 'back', 'upgrade']

    /** Analyses the image or a selection, and returns the content of summary.json. docs/qupath.md lists the options. */
    static Map analyse(Map options = [:]) {
        runWithStatusFile { ImageSession session ->
            Set<String> unknownOptions = options.keySet() - ANALYSIS_OPTIONS
            if (unknownOptions) {
                throw new QulymphException(
                        "There is no option ${unknownOptions.join(', ')}; choose from ${ANALYSIS_OPTIONS.join(', ')}.")
            }
            if (options.selection != null)
                session.region = AnalysisRegion.fromAreas(options.selection as Collection)
            if (options.model)
                session.modelDirectory = new File(options.model.toString()).absolutePath
            session.existingNuclei = options.existingNuclei ? true : false
            session.editable = options.editable ? true : false
            session.redo = options.redo ? true : false
            session.restoreDeleted = options.restoreDeleted ? true : false
            if (options.regionsFor != null)
                session.regionTypes = [options.regionsFor].flatten()*.toString()
            session.zIndex = Hosts.current.findViewedPlane(session.findOpenImage())
            session.progress = createProgressLogger()
            session.analyseAndUpdateTables()
        } as Map
    }

    /** Imports the cells inside `annotations`, on an image with more cells than QuPath's limit. */
    static void loadCells(Collection<PathObject> annotations) {
        runWithStatusFile { ImageSession session -> session.loadCells(AnalysisRegion.fromAreas(annotations)) }
    }

    /** Stores the current class of each cell in `objects`, or inside an annotation in it, as a correction. */
    static void confirm(Collection<PathObject> objects) {
        storeEdits { ImageEdits edits -> edits.confirmCells(objects, 'confirmed') }
    }

    /** Stores each annotation's class as the label of the cells inside it or under its points. */
    static void labelCells(Collection<PathObject> annotations) {
        storeEdits { ImageEdits edits -> edits.labelCells(annotations) }
    }

    /** Stores each classified area in `annotations` as an area correction, whatever its class. */
    static void teachAreas(Collection<PathObject> annotations) {
        storeEdits { ImageEdits edits ->
            if (edits.labelAreas(annotations) == 0)
                throw new QulymphException('teachAreas needs at least one area annotation that has a class.')
        }
    }

    /** Withdraws the cell and area corrections that `objects` cover. Returns their count. */
    static int withdraw(Collection<PathObject> objects) {
        runWithStatusFile { ImageSession session ->
            session.region = AnalysisRegion.fromObjects(objects)
            session.withdrawCorrections()
        } as int
    }

    /** Retrains from the whole project and reclassifies it, so run it for one image only. Returns the scores. */
    static String retrain(Map options = [:]) {
        runWithStatusFile { ImageSession session ->
            if (session.project == null || !RETRAINING_OPTIONS.containsAll(options.keySet())) {
                throw new QulymphException(
                        "Retraining needs a project, and has only the options ${RETRAINING_OPTIONS.join(', ')}.")
            }
            ProjectSession projectSession = new ProjectSession(
                    project: session.project,
                    progress: createProgressLogger(),
                    findOpenImage: { ProjectImageEntry entry ->
                        entry.is(session.entry) ? session.findOpenImage() : Hosts.current.findOpenImage(entry)
                    })
            MessageResponse response = options.back
                    ? projectSession.revertModel()
                    : projectSession.retrain(options.recall as List, options.upgrade ? true : false)
            [response.table()?.collect { it.join('\t') }?.join('\n'), response.message()].findAll().join('\n\n')
        }
    }

    /** Removes qulymph's objects from the image. Returns the count of those kept because the user edited them. */
    static int removeResults() {
        runWithStatusFile { ImageSession session -> session.removeResults() } as int
    }

    /** Formats the result of `analyse` as one line. */
    static String describe(Map summary) {
        String cellSentence = summary.no_cells ?: String.format(
                Locale.ROOT, '%,d cells%s.', summary.cells as long, summary.warnings ? ' (unreliable)' : '')
        String subtypeSentence = ''
        if (summary.subtype) {
            subtypeSentence = String.format(Locale.ROOT, ' %s (%.0f%%), for research only.',
                    summary.subtype, 100 * summary.probabilities[summary.subtype])
        } else if (summary.no_call) {
            subtypeSentence = " No call: $summary.no_call"
        }
        [cellSentence + subtypeSentence, *(summary.model_notes ?: []), summary.note].findAll().join(' ').trim()
    }

    private static void storeEdits(Closure addEdits) {
        runWithStatusFile { ImageSession session ->
            ImageEdits edits = ImageEdits.scan(session.findOpenImage(), true)
            addEdits(edits)
            session.syncCorrections(edits)
        }
    }

    /** Returns a progress callback that logs each new stage, and throws once the script is interrupted. */
    private static Closure createProgressLogger() {
        String currentStage = null
        return { String stage, int done, int total ->
            if (Thread.currentThread().isInterrupted())
                throw new InterruptedException()
            if (stage != currentStage) {
                currentStage = stage
                LoggerFactory.getLogger(Qulymph).info('qulymph: {}', stage)
            }
        }
    }

    /**
     * Calls `action` with a session for the current image, and returns its result.
     *
     * QuPath exits with status 0 when a script fails. So a file named *.failed is written for the
     * image first, and is replaced by *.ok only on success.
     */
    private static Object runWithStatusFile(Closure action) {
        ImageSession session = createCurrentSession()
        String imageName = QP.getCurrentImageName()
        Path projectDirectory = session.project?.getPath()?.parent
        Path parentDirectory = projectDirectory == null ? Path.of(System.getProperty('user.home')) : projectDirectory
        Path statusDirectory = Files.createDirectories(parentDirectory.resolve('qulymph').resolve('status'))
        String fileStem = session.entry?.getID() ?: imageName.replaceAll(/[^\w.-]/, '_')
        Path failureFile = statusDirectory.resolve(fileStem + '.failed')
        Path successFile = statusDirectory.resolve(fileStem + '.ok')
        Files.writeString(failureFile, "$imageName: did not finish\n")
        Files.deleteIfExists(successFile)
        try {
            // A window already holds the lock. Without one, QuPath saves after the script, so it is held until exit.
            if (projectDirectory != null && !Hosts.current.hasWindow())
                ProjectLock.acquireShared(projectDirectory)
            Object result = action(session)
            Files.writeString(successFile, "$imageName\n")
            Files.delete(failureFile)
            return result
        } catch (Exception error) {
            Files.writeString(failureFile, "$imageName: ${error.message}\n")
            throw error
        }
    }

    private static ImageSession createCurrentSession() {
        ImageData image = QP.getCurrentImageData()
        if (image == null)
            throw new QulymphException('No image is open; open one, or run the script for a project.')
        ProjectImageEntry entry = QP.getProjectEntry()
        new ImageSession(project: entry == null ? null : QP.getProject(), entry: entry, findOpenImage: { image })
    }
}
