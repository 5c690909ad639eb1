"""Figures, circuitsvis views and the HTML page, drawn from results with no model loaded."""
