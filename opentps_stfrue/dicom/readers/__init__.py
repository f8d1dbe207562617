"""One reader for each type of DICOM object."""
