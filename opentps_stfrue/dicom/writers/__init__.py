"""One writer for each type of DICOM object."""
