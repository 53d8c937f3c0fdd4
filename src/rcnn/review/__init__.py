"""Finding the labels that are probably wrong, and mending them."""
