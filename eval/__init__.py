"""Scoring protocols and their reports."""
