"""From stored runs to report.md, figures/ and results.csv."""
