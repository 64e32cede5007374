"""What every layer uses: errors, types, schemas, names, options, and how progress and warnings are reported."""
