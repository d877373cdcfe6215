"""Saving a fit so that it goes on exactly."""
