"""Names that different systems have formatted or encoded differently."""

import pytest

from cxrd.storage.database.name_comparison import has_name_conflict


def misread(name, actual_codec, assumed_codec="latin-1"):
    return name.encode(actual_codec).decode(assumed_codec)


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("Müller^Jürgen", "utf-8"),
        ("Иванов^Иван", "utf-8"),
        ("Иванов^Иван", "cp1251"),
        ("Иванов^Иван", "koi8-r"),
        ("Łęcki^Paweł", "cp1250"),
        ("Παππάς^Νίκος", "cp1253"),
        ("王^明", "gb18030"),
        ("山田^太郎", "cp932"),
        ("김^민수", "cp949"),
    ],
)
def test_name_in_undeclared_character_set_agrees_with_itself_only(name, codec):
    assert not has_name_conflict(name, misread(name, codec))
    assert not has_name_conflict(misread(name, codec), name)
    for other_name in ("Петров^Олег", "Smith^John", "李^娜"):
        assert has_name_conflict(misread(name, codec), other_name)


def test_names_that_both_systems_misread_are_compared_by_their_bytes():
    assert not has_name_conflict(misread("Иванов", "cp1251"), misread("ИВАНОВ", "cp1251", "cp1252"))
    assert not has_name_conflict(misread("Šimek", "cp1250"), misread("Šimek", "cp1250", "cp1252"))
    assert has_name_conflict(misread("Иванов", "cp1251"), misread("Петров", "cp1251", "cp1252"))
