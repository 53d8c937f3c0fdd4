"""Class-agnostic boxes that may hold objects."""
