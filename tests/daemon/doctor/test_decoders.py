"""The check `decoders`."""

import imagecodecs

from cxrd.doctor.decoders import check_decoders


def test_decoder_check_passes_for_every_offered_syntax():
    assert list(check_decoders()) == [("ok", "a test image decodes in each of the 16 offered transfer syntaxes")]


def test_decoder_check_fails_for_wrong_pixels_and_warns_of_missing_codec(monkeypatch):
    decode_jpegls = imagecodecs.jpegls_decode
    monkeypatch.setattr(imagecodecs, "jpegls_decode", lambda data: decode_jpegls(data) ^ 1)
    monkeypatch.setattr(imagecodecs.PACKBITS, "available", False)
    failure, warning = check_decoders()
    assert failure.status == "failed"
    assert " in JPEG-LS Lossless " in failure.detail
    assert warning.status == "warning"
    assert " not offer RLE Lossless; " in warning.detail
