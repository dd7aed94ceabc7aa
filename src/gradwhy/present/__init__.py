"""What the user sees of a report, a history or a comparison: terminal text, JSON, HTML, tables and plots."""
