"""The HTML reports, their figures, and the tables and figures of the research commands."""
