package qulymph.core

/** The completed fraction and the remaining time of a plan's steps. Times are seconds since its start. */
class OverallProgress {
    /** The plan's speed counts as if this fraction of the work had been timed at it. */
    private static final double PRIOR_FRACTION = 0.1d
    private static final double MAX_FRACTION = 0.99d

    private final List<PlannedStep> steps
    private int stepIndex
    private double stepStartTime
    private double reportedFraction

    OverallProgress(List<PlannedStep> steps) { this.steps = steps }

    /** Returns the planned duration of `steps` in seconds. */
    static double sumSeconds(List<PlannedStep> steps) { steps.sum(0d) { it.seconds() } as double }

    /** Returns a duration with no more precision than an estimate has. */
    static String formatDuration(double seconds) {
        if (seconds < 45)
            return 'under a minute'
        long minutes = Math.round(seconds / 60)
        if (minutes < 15)
            return "about $minutes min"
        if (minutes < 90)
            return "about ${5 * Math.round(minutes / 5d)} min"
        double hours = minutes < 300 ? Math.round(minutes / 30d) / 2d : Math.round(minutes / 60d)
        "about ${BigDecimal.valueOf(hours).stripTrailingZeros().toPlainString()} hours"
    }

    /** Records that the steps before `index` are complete. */
    void startStep(int index, double time) {
        int boundedIndex = Math.min(index, steps.size() - 1)
        if (boundedIndex > stepIndex) {
            stepIndex = boundedIndex
            stepStartTime = time
        }
    }

    /** Returns the state at `time`. `stageSeconds` is the running stage's measured remaining time, or 0. */
    ProgressState computeState(double time, double stageSeconds) {
        double priorSeconds = PRIOR_FRACTION * sumSeconds(steps)
        double completedSeconds = priorSeconds + sumSeconds(steps.take(stepIndex))
        double plannedSeconds = steps[stepIndex].seconds()
        double slowdown = (priorSeconds + stepStartTime) / completedSeconds
        double stepSeconds = Math.max(slowdown * plannedSeconds - (time - stepStartTime), stageSeconds)
        // A step that overruns also predicts that the later ones will.
        slowdown = (priorSeconds + time + stepSeconds) / (completedSeconds + plannedSeconds)
        double remainingSeconds = stepSeconds + slowdown * sumSeconds(steps.drop(stepIndex + 1))
        reportedFraction = Math.max(reportedFraction, Math.min(time / (time + remainingSeconds), MAX_FRACTION))
        String remainingText = remainingSeconds > 0 ?
                "${formatDuration(remainingSeconds).capitalize()} left" : 'Taking longer than estimated'
        new ProgressState(steps[stepIndex].title(), reportedFraction, remainingText)
    }
}

/** `fraction` never decreases. */
record ProgressState(String stepTitle, double fraction, String remainingText) {}
