"""Results that are named by their content, and kept from one run to the next."""
