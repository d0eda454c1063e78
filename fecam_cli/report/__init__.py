"""Results, tables, figures and the HTML page."""
