"""Delta and Iceberg tables. Their libraries list the files and the deletes, and our own readers read the files."""
