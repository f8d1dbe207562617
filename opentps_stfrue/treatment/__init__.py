"""The treatment plan and the treatment machine as plain data."""
