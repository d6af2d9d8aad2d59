"""The modules that compute losses."""
