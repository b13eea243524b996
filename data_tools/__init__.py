"""Raw files in, prepared data sets out."""
