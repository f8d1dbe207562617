"""Clinical goals: limits on dose-volume metrics, the files that state them, and the verdicts on them."""
