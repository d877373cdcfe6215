"""The controller command's results as text, tables and a page."""
