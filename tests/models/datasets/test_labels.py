import pytest

from cxrd_models.datasets.labels import read_label_table, read_labelled_images
from cxrd_models.errors import SetupError
from cxrd_models.labelling import MinedLabel


@pytest.fixture
def parse_table(tmp_path):
    """Return a function that reads a label table from its text. The files in/a.png and in/b.png exist."""
    (tmp_path / "in").mkdir()
    for name in ("a.png", "b.png"):
        (tmp_path / "in" / name).touch()

    def parse_text(text, encoding="utf-8"):
        (tmp_path / "films.csv").write_bytes(text.encode(encoding))
        return read_labelled_images(tmp_path / "films.csv")

    return parse_text


@pytest.mark.parametrize(
    "text",
    [
        "file,age,pneumonia\nin/a.png,0.5,1\nin/b.png,,0\n",
        "\ufeffFile;Age;PNEUMONIA\r\nin\\a.png;0,5;TRUE\r\nin\\b.png;NA;FALSE\r\n;;\r\n",
        "Films, 2024\n\n file \tage\tpneumonia\t\n\nin/a.png\t006M\tYes\t\nin/b.png\t\tno\t\n",
        'sep=;\n"pneumonia";"file";"age"\n"1.0";"in/a.png";"0.5"\npneumonia;file;age\n0;in/b.png\n0;./in/b.png',
        "Image Index,Patient Age,pneumonia\nin/a.png,0.5,1\nin/b.png,999,0",
        '{"file": "in/a.png", "age": 0.5, "pneumonia": true}\n\n{"File": "in/b.png", "age": null, "pneumonia": 0}',
    ],
)
def test_label_table_parses_identically_in_every_dialect(parse_table, text):
    labels = [(image.path.name, image.age, image.pneumonia) for image in parse_table(text)]
    assert labels == [("a.png", 0.5, True), ("b.png", None, False)]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("in/a.png,4,-1", "line 2: `pneumonia` is '-1'. Write 1 or 0"),
        ("in/a.png,4,", "line 2: `pneumonia` is empty"),
        ("in/a.png,4,1\n\nin/c.png,4,1", "line 4: there is no file .*c.png"),
        ("in/a.png,old,1", "line 2: `age` is 'old'"),
        ("in/a.png,0,1,1", "line 2: more cells than columns"),
        ("in/a.png,4,1\nin/a.png,4,0", "line 3: line 2 gives the same file the other label"),
        ('"in/a.png,4,1', "not valid CSV"),
        ("", "lists no films"),
    ],
)
def test_error_identifies_invalid_row(parse_table, rows, message):
    with pytest.raises(SetupError, match=message):
        parse_table(f"file,age,pneumonia\n{rows}")


def test_error_identifies_invalid_header_or_encoding(parse_table):
    with pytest.raises(SetupError, match="no header row with the columns file, pneumonia"):
        parse_table("path,label\nin/a.png,1")
    with pytest.raises(SetupError, match="two columns named `pneumonia`"):
        parse_table("file,pneumonia,Pneumonia\nin/a.png,1,0")
    with pytest.raises(SetupError, match="CSV UTF-8"):
        parse_table("file,pneumonia\nin/a.png,1", "utf-16")


def test_observation_is_negative_only_if_source_annotates_it(parse_table):
    first, second = parse_table("file,source,pneumonia,labels\nin/a.png,x,0,effusion|Mass\nin/b.png,y,0,No Finding")
    assert first.observations == {"Lung Lesion": True, "Pleural Effusion": True}
    assert second.observations == {"No Finding": True}


def test_common_headings_map_to_standard_columns(parse_table):
    (image,) = parse_table("file,PatientID,Gender,age,pneumonia\nin/a.png,7,F,90+,0")
    assert (image.get_cell("patient_id"), image.get_cell("sex"), image.age) == ("7", "F", 90)


def test_row_with_unrecognised_label_has_no_negative_observations(parse_table, caplog):
    first, second = parse_table("file,pneumonia,Finding Labels\nin/a.png,0,Effusion\nin/b.png,0,Mass|Fluid")
    assert first.observations == {"Lung Lesion": False, "Pleural Effusion": True}
    assert second.observations == {"Lung Lesion": True}
    assert "the first on line 3" in caplog.text


@pytest.fixture
def parse_report_table(parse_table, tmp_path):
    """Like `parse_table`, but the function returns the LabelTable. The file in/c.png exists too."""
    (tmp_path / "in/c.png").touch()

    def parse_text(text):
        parse_table(text)
        return read_label_table(tmp_path / "films.csv")

    return parse_text


def test_report_gives_mined_labels_and_uncertain_films_are_apart(parse_report_table):
    table = parse_report_table(
        "file,Final Report\nin/a.png,Pneumonia. Possible effusion.\nin/b.png,Possible pneumonia.\n"
        "in/c.png,Report to follow.\nin/missing.png,"
    )

    (image,) = table.images
    assert image.pneumonia
    assert image.mined_labels["Pneumonia"] == MinedLabel("positive", "Pneumonia.")
    assert image.observations["Pneumothorax"] is False
    assert "Pleural Effusion" not in image.observations
    assert image.get_label("Pleural Effusion") == "uncertain"
    assert [image.path.name for image in table.uncertain_images] == ["b.png", "c.png"]
    assert table.unlabelled_count == 1


def test_reader_labels_outrank_report(parse_table, caplog):
    report = "Possible pneumonia. Effusion. Cardiomegaly. Edema. Fracture."
    first, second = parse_table(
        f"file,pneumonia,labels,cardiomegaly,edema,report\nin/a.png,0,No Finding,0,-1,{report}\n"
        "in/b.png,,,,,Pneumonia.\nin/b.png,0,Effusion,,,\nin/b.png,,,,,Pneumonia."
    )

    assert (first.pneumonia, second.pneumonia) == (False, False)
    assert [first.get_label(name) for name in ("Pleural Effusion", "Cardiomegaly", "Edema", "Fracture")] == [
        "negative",
        "negative",
        None,
        "positive",
    ]
    assert "Pneumonia" not in first.mined_labels
    assert "`edema` is neither 1 nor 0 in 1 rows, the first on line 2" in caplog.text


@pytest.mark.parametrize(
    "text",
    [
        "logged_as,pneumonia,cardiomegaly,reader_pneumonia,file,report\n1,positive,positive,,in/a.png,Clear lungs.\n"
        "2,negative,negative,1,in/b.png,\n3,not assessed,not assessed,,,",
        "pneumonia,pneumonia_score,cardiomegaly,reader_pneumonia,file,report\n"
        "positive,0.9,positive,,in/a.png,Clear lungs.\nnegative,0.1,negative,1,in/b.png,",
        '{"logged_as": "1", "pneumonia": {"present": true}, "file": "in/a.png", "report": "Clear lungs."}\n'
        '{"logged_as": "2", "pneumonia": {"present": false}, "file": "in/b.png", "reader_pneumonia": 1}\n'
        '{"logged_as": "3", "pneumonia": null, "file": null, "report": null}',
    ],
)
def test_decisions_in_batch_results_are_not_labels(parse_table, text):
    first, second = parse_table(text)
    assert (first.pneumonia, first.observations["Cardiomegaly"]) == (False, False)
    assert (second.pneumonia, second.observations) == (True, {})


def test_label_in_decision_column_of_batch_results_is_rejected(parse_table):
    with pytest.raises(SetupError, match=r"line 3: .*`reader_pneumonia`"):
        parse_table("file,pneumonia,pneumonia_score,report\nin/a.png,positive,0.9,Clear.\nin/b.png,1,0.1,Clear.")
    (image,) = parse_table("file,pneumonia,pneumonia_score\nin/a.png,1,0.1")  # not batch results
    assert image.pneumonia


def test_table_with_neither_labels_nor_reports_is_rejected(parse_table):
    with pytest.raises(SetupError, match="has no labels"):
        parse_table("file,pneumonia,report\nin/a.png,,")


def test_report_may_exceed_default_csv_field_limit(parse_table):
    (image,) = parse_table(f"file,report\nin/a.png,Clear.{' ' * 150_000}Pneumonia.")
    assert image.pneumonia
