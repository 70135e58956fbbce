"""HTML reports and JSON results."""
