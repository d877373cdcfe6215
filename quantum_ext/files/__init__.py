"""Reads a network from a user's file."""
