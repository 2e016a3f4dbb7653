"""QuPath projects and image servers; the only package that uses paquo."""
