"""Stream JSON, XML, CSV and plain text within size limits."""
