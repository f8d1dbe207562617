"""The Dose check panel in OpenTPS's window. Importing any module here, except `launcher`, needs a display."""
