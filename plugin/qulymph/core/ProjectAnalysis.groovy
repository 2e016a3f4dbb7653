package qulymph.core

import java.util.concurrent.CancellationException

/** Analyses several images of an open project, and summarises the outcome. */
class ProjectAnalysis {
    /** The start of TRAINING_SLIDE_NOTE in reporting/explanation.py. */
    private static final String TRAINING_SLIDE_NOTE = 'The model was trained on this slide'
    private static final int MAX_LISTED_NAMES = 5

    private final List<ImageOutcome> outcomes = []
    private final List<String> problems = []

    /** Analyses the images of `sessions`, reporting each as a step to `progress`, and updates the tables. */
    void analyseImages(ProjectSession projectSession, List<ImageSession> sessions, Closure progress) {
        // One request per image, so that an image that crashes Python does not stop the others.
        sessions.eachWithIndex { ImageSession session, int index ->
            progress(Protocol.STEPS_STAGE, index, sessions.size())
            session.skipCurrent = true
            session.progress = progress
            try {
                addResult(session.entry.getImageName(), session.analyse())
            } catch (CancellationException cancellation) {
                throw cancellation
            } catch (Exception error) {
                addFailure(session.describeFailure(error))
            }
        }
        problems.addAll(projectSession.updateTables(true))
    }

    /** Adds the result of `ImageSession.analyse`. */
    void addResult(String imageName, Map summary) { outcomes << new ImageOutcome(imageName, summary) }

    /** Adds an image that could not be analysed. */
    void addFailure(String message) {
        outcomes << new ImageOutcome(null, null)
        problems << message
    }

    /** Returns whether an image failed or has a warning, or a case's slides disagree. */
    boolean hasWarnings() { problems || outcomes.any { it.summary()?.warnings } }

    /** Returns the count of analysed images, the tally of calls, and each distinct problem or note once. */
    String formatSummary() {
        List<ImageOutcome> results = outcomes.findAll { it.summary() != null }
        List<String> paragraphs = ["${results.size()} of ${outcomes.size()} images are analysed.".toString()]
        paragraphs << formatTally(results*.summary())
        paragraphs.addAll(groupMessages(results) { Map summary -> summary.no_call ? ["No call. $summary.no_call"] : [] })
        paragraphs.addAll(groupMessages(results) { Map summary -> summary.model_notes ?: [] })
        paragraphs.addAll(problems)
        paragraphs.addAll(groupMessages(results) { Map summary ->
            // The note repeats the model's notes.
            List<String> omittedSentences = [ImageSession.ALREADY_CURRENT_NOTE] + (summary.model_notes ?: [])
            [omittedSentences.inject((summary.note ?: '').toString()) { note, sentence -> note - sentence }.trim()]
        })
        paragraphs.findAll().join('\n\n')
    }

    /** Returns '' if no subtype model was applied. */
    private static String formatTally(List<Map> summaries) {
        Map<String, Integer> callCounts = summaries*.subtype.findAll().countBy { it }.sort()
        int noCallCount = summaries.count { !it.subtype && it.no_call }
        List<String> counts = callCounts.collect { subtype, count -> "$subtype: $count".toString() }
        if (noCallCount)
            counts << "No call: $noCallCount".toString()
        int trainingCallCount = summaries.count { Map summary ->
            summary.subtype && summary.model_notes?.any { it.startsWith(TRAINING_SLIDE_NOTE) }
        }
        String trainingSentence = trainingCallCount ? " Calls on slides that the model was trained on: $trainingCallCount." : ''
        counts ? "Subtypes, for research only. ${counts.join('; ')}.$trainingSentence" : ''
    }

    /** Returns each distinct message of `listMessages`, after the names of the images that have it. */
    private static List<String> groupMessages(List<ImageOutcome> results, Closure<List> listMessages) {
        Map<String, List<String>> namesByMessage = [:]
        for (ImageOutcome result : results) {
            for (Object message : listMessages(result.summary()).findAll())
                namesByMessage.computeIfAbsent(message.toString()) { [] } << result.imageName()
        }
        namesByMessage.collect { String message, List<String> names ->
            int omittedCount = names.size() - MAX_LISTED_NAMES
            String subject = names.take(MAX_LISTED_NAMES).join(', ') + (omittedCount > 0 ? " and $omittedCount more" : '')
            "${names.size() > 1 && names.size() == results.size() ? 'Every image' : subject}: $message".toString()
        }
    }
}

/** Both fields are null for an image that failed. */
record ImageOutcome(String imageName, Map summary) {}
