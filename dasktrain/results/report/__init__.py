"""The HTML report: one file, which holds its data, its scripts and plotly.js."""
