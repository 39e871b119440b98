"""Tables in text files: CSV, TSV and whitespace lists."""
