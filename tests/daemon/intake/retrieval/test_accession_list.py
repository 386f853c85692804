import pytest

from cxrd.intake.retrieval.accession_list import read_accession_numbers
from cxrd_models.errors import SetupError


@pytest.fixture(params=["list.txt", "list.csv"])
def read_list(request, tmp_path):
    def read_content(content):
        path = tmp_path / request.param
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_accession_numbers(path)

    return read_content


@pytest.mark.parametrize(
    "content",
    [
        "00123\nA-7\n",
        "\ufeff00123\r\n\r\n  A-7\xa0\r\n00123",
        "00123, A-7",
        "00123,,\nA-7,,\n,,\n",
        '"00123"\n"A-7"\n',
        '="00123"\n\'A-7\n',
        "# from the RIS, in May\n00123\nA-7\n",
        "Accession Number\n00123\n\ufeffAccession Number\nA-7\n",
        "Chest films, May\n\nAcc #\n00123\nA-7\n",
        'Chest films\nName;AccessionNumber;Date\n"Doe; J";00123;1.5.2024\nRoe;;\nPoe;A-7;\n',
        "Accession No.\tPatient ID\n00123\t1\nA-7\t2\n",
        '{"accession_number": "00123"}\n{"accession_number": "A-7", "patient_id": 2}\n',
    ],
)
def test_list_is_read_as_users_save_it(read_list, content):
    assert read_list(content) == ["00123", "A-7"]


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("", "has no accession numbers"),
        ("accession_number\n", "has no accession numbers"),
        ("A1\nA*\n", "line 2: .* no wildcard"),
        ("A1\n1.23457E+11\n", "line 2: a spreadsheet has reformatted"),
        ("A1\n1,23457E+11\n", "line 2: a spreadsheet has reformatted"),
        ("1,23457E+11\n", "line 1: a spreadsheet has reformatted"),
        ("accession,id\n123.0,1\n", "line 2: a spreadsheet has reformatted"),
        ("A1,P1\nA2,P2\n", "no header row with the column accession_number"),
        ("A1\n".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_ambiguous_list_is_refused(read_list, content, expected_message):
    with pytest.raises(SetupError, match=expected_message):
        read_list(content)
