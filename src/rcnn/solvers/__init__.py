"""Fits that take arrays and give weights: SVMs, ridge regression and calibration."""
