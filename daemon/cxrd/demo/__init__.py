"""`cxrd demo`: a modality, the daemon and a PACS, all on loopback."""
