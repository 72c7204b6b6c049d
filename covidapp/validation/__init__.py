"""A validation study: results joined with the user's references, and the report of their metrics."""
