"""Builds the response of the Store transaction, in DICOM JSON or in XML."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, tostring

from pydicom import Dataset
from starlette.responses import Response

from cxrd.intake.store_request import OUT_OF_RESOURCES, SUCCESS
from cxrd.intake.stow_rs.multipart import PartResult

JSON_MEDIA_TYPE = "application/dicom+json"
XML_MEDIA_TYPE = "application/dicom+xml"


def build_response(results: Sequence[PartResult], accept_header: str) -> Response:
    """Return JSON, unless `accept_header` names only XML."""
    dataset = _build_response_module(results)
    status_code = _select_status_code(results)
    if "xml" in accept_header and "json" not in accept_header:
        root = Element("NativeDicomModel", xmlns="http://dicom.nema.org/PS3.19/models/NativeDICOM")
        _append_xml_attributes(root, dataset)
        return Response(tostring(root, "utf-8", xml_declaration=True), status_code, media_type=XML_MEDIA_TYPE)
    return Response(dataset.to_json(), status_code, media_type=JSON_MEDIA_TYPE)


def _select_status_code(results: Sequence[PartResult]) -> int:
    statuses = {result.status for result in results}
    if statuses == {SUCCESS}:
        return 200
    if SUCCESS in statuses:
        return 202
    return 503 if OUT_OF_RESOURCES in statuses else 409


def _build_response_module(results: Sequence[PartResult]) -> Dataset:
    """Build the Store Instances Response Module of PS3.18 I.1. There is no WADO-RS, so each Retrieve URL is empty."""
    dataset = Dataset()
    dataset.RetrieveURL = None
    for result in results:
        item = Dataset()
        if result.instance:
            item.ReferencedSOPClassUID = result.instance.sop_class_uid
            item.ReferencedSOPInstanceUID = result.instance.sop_instance_uid
        if result.status == SUCCESS:
            item.RetrieveURL = None
            sequence_keyword = "ReferencedSOPSequence"
        else:
            item.FailureReason = result.status
            sequence_keyword = "FailedSOPSequence" if result.instance else "OtherFailuresSequence"
        dataset.setdefault(sequence_keyword, []).value.append(item)
    return dataset


def _append_xml_attributes(parent: Element, dataset: Dataset) -> None:
    """Append the elements of `dataset` to `parent`, in the Native DICOM Model of PS3.19 A.1."""
    for element in dataset:
        xml_attributes = {"tag": f"{element.tag:08X}", "vr": element.VR, "keyword": element.keyword}
        node = SubElement(parent, "DicomAttribute", xml_attributes)
        if element.VR == "SQ":
            for item_number, item in enumerate(element.value, 1):
                _append_xml_attributes(SubElement(node, "Item", number=str(item_number)), item)
        elif not element.is_empty:
            SubElement(node, "Value", number="1").text = str(element.value)
