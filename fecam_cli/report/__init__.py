"""Metrics, tables, figures and the HTML page."""
