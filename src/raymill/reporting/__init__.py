"""A run or a sweep as others see it: report.html."""
