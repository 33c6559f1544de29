"""Reports as HTML and SVG. They have no scripts, and refer to nothing outside themselves."""
