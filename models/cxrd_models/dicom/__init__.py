"""DICOM parsing that the models and the daemon share: files, attribute values and compressed codestreams."""
