"""The train command's results as text, tables and a page."""
