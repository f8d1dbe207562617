"""Index, select, read and write DICOM objects."""
