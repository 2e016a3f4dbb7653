"""Cross-validation, metrics, baselines and the evaluation report."""
