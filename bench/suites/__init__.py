"""One module per benchmark. Each has `cases()`, which yields its cases one at a time."""
