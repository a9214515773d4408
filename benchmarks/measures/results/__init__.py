"""Scoring, predicting, exported models, the report and the monitor."""
