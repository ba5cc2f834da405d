"""Long and wide tables: applying a schema, and rendering fills back through it."""
