"""Scoring classifiers task by task: the replay, the metrics and the baselines."""
