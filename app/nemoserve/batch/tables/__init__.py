"""A batch over a table of plain rows: each row becomes a request, and gets its answer as two more columns."""
