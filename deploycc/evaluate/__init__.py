"""Measure a bundle: whether it matches its source model, and how accurate it is."""
