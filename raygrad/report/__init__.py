"""A run as people see it: the verdict, the status, and the HTML page."""
