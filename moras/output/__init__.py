"""The terminal, table formats, the style of figures and the report's page."""
