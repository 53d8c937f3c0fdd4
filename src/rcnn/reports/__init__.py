"""Drawings, plots, tables and pages."""
