"""Cell tables, measurements, classification and corrections."""
