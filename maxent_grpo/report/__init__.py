"""Say whether training helped: intervals, the verdict and the page."""
