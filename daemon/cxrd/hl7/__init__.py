"""The HL7 v2 codec: escaping, parsing, acknowledgements and MLLP framing."""
