"""HL7 intake: an MLLP server that stores reports (ORU and MDM) and patient corrections (ADT)."""
