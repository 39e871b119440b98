"""Tables and arrays, read from users' files and written to them."""
