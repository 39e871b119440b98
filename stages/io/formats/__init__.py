"""One reader for each format, behind two interfaces: `Table` and `Array`."""
