"""DICOM service class users: associations, C-STORE and C-ECHO."""
