"""The tables, findings, figures and HTML page of a study."""
