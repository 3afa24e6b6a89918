"""A run as others see it: report.html, and the trackers."""
