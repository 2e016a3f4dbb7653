package qulymph.core

/** The actions that the panel suggests, in order of priority. */
enum NextStep {
    CREATE_PROJECT('Create a project...', 'A project keeps your slides, corrections and models together.'),
    ADD_IMAGES('Add images...', 'The project has no slide yet.'),
    OPEN_IMAGE('Open the first image', 'Open a slide to analyse it or to read its results.'),
    ENTER_PIXEL_SIZE('Enter the pixel size...', 'Cells can be found only at a known scale.'),
    RETRAIN('Retrain from corrections', 'The model has not learned your latest corrections.'),
    ANALYSE_PROJECT('Analyse project...', "Give the images the results of the project's current model."),
    ANALYSE_IMAGE('Analyse this image', 'Finds and types its cells, and outlines its follicles.'),
    SHOW_EVIDENCE('Show the evidence', 'Check where the model found this subtype.'),
    ADD_TO_PROJECT('Create a project...', 'Corrections and training need this image to be in a project.'),
    REVIEW_CELLS('Review cells', 'Types marked "by shape" come from rules. Label some cells to teach your own.'),
    ENTER_DIAGNOSES('Enter diagnoses...', 'A subtype model learns from slides of two or more diagnoses.'),
    MEASURE_ACCURACY('Measure accuracy...', 'Find out whether these cases are enough to tell the diagnoses apart.'),
    TRAIN_MODEL('Train a model...', "Learn the subtypes from the project's diagnoses."),
    ADD_CASES('Add more cases...', 'The model makes no call until it is trained on enough cases to beat chance.')

    final String buttonText
    final String reason

    NextStep(String buttonText, String reason) {
        this.buttonText = buttonText
        this.reason = reason
    }

    /** Returns the steps that apply, best first. Either argument is null if no project, or no image, is open. */
    static List<NextStep> listApplicable(ProjectState project, SlideState slide) {
        if (slide == null)
            return [project == null ? CREATE_PROJECT : project.imageCount ? OPEN_IMAGE : ADD_IMAGES]
        boolean needsAnalysis = !slide.summary || slide.isSelection() || slide.outdatedReason
        boolean isInProject = project != null && slide.isInProject
        boolean needsModel = isInProject && !project.hasSubtypeModel
        Map<NextStep, Boolean> conditions = [
                (ENTER_PIXEL_SIZE): !slide.hasPixelSize && !slide.summary.subtype,
                (RETRAIN): isInProject && (project.hasNewCorrections || slide.hasUnstoredEdits),
                (ANALYSE_PROJECT): needsAnalysis && isInProject && project.hasSubtypeModel && project.imageCount > 1,
                (ANALYSE_IMAGE): needsAnalysis,
                (SHOW_EVIDENCE): slide.summary.subtype != null,
                (ADD_TO_PROJECT): project == null,
                (REVIEW_CELLS): needsModel && !project.hasCellClassifier && slide.summary.cells > 0,
                (ENTER_DIAGNOSES): needsModel && project.diagnosisCount < 2,
                (MEASURE_ACCURACY): needsModel && project.diagnosisCount >= 2 && !project.hasEvaluation,
                (TRAIN_MODEL): needsModel && project.diagnosisCount >= 2,
                (ADD_CASES): isInProject && slide.model?.training?.beat_chance == false]
        conditions.findAll { it.value }.keySet().sort()
    }
}
