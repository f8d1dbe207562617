"""Images, structures, registration and ray tracing.

A SimpleITK image holds the geometry. Arrays and their indices are in [z, y, x] order, whereas points are (x, y, z) in
mm in DICOM's patient coordinates: x to the left, y to posterior and z to superior (LPS).
"""
