"""Fixtures, fakes and data builders that the tests share."""
