"""Labelled images: one record type, and a reader for each format."""
