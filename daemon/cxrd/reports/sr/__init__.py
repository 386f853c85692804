"""DICOM Structured Reports: content items, the two templates, and a plain-text renderer."""
