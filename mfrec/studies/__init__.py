"""Many runs for one answer: cross-validation, tuning, experiments, and their reports."""
