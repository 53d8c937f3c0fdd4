"""From an image and its boxes to features and scores."""
