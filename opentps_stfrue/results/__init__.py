"""The stored result: its schema, writing and loading."""
