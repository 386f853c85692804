"""The command set codec must agree with pynetdicom's."""

from io import BytesIO

import pytest
from pynetdicom.dimse_messages import C_GET_RQ, C_GET_RSP, C_STORE_RSP
from pynetdicom.dimse_primitives import C_GET, C_STORE
from pynetdicom.dsutils import encode

from cxrd.net.command_sets import decode_get_response, encode_get_request, encode_store_response

GET_RESPONSE_VALUES = {
    "MessageIDBeingRespondedTo": 1,
    "Status": 0xB000,
    "NumberOfRemainingSuboperations": None,
    "NumberOfCompletedSuboperations": 300,
    "NumberOfFailedSuboperations": 2,
    "NumberOfWarningSuboperations": 0,
}


def make_primitive(primitive_class, **values):
    primitive = primitive_class()
    for keyword, value in {"AffectedSOPClassUID": "1.2.3", **values}.items():
        setattr(primitive, keyword, value)
    return primitive


def encode_with_pynetdicom(message_class, primitive):
    message = message_class()
    message.primitive_to_message(primitive)
    return encode(message.command_set, True, True)


def test_get_request_matches_pynetdicom():
    request = make_primitive(C_GET, MessageID=7, Priority=2, Identifier=BytesIO(b"keys"))
    assert encode_get_request(request) == encode_with_pynetdicom(C_GET_RQ, request)


@pytest.mark.parametrize("instance_uid", ["1.2.3", "1.2.34", None])
@pytest.mark.parametrize("status", [0, 0xA700])
def test_store_response_matches_pynetdicom(instance_uid, status):
    response = make_primitive(C_STORE, MessageIDBeingRespondedTo=0, Status=status, AffectedSOPInstanceUID=instance_uid)
    assert encode_store_response(response) == encode_with_pynetdicom(C_STORE_RSP, response)


def test_get_response_keeps_status_and_counts():
    response = decode_get_response(encode_with_pynetdicom(C_GET_RSP, make_primitive(C_GET, **GET_RESPONSE_VALUES)))
    assert {keyword: getattr(response, keyword) for keyword in GET_RESPONSE_VALUES} == GET_RESPONSE_VALUES


def test_other_command_sets_are_left_to_pynetdicom():
    response = make_primitive(C_GET, **GET_RESPONSE_VALUES)
    truncated = encode_with_pynetdicom(C_GET_RSP, response)[:-1]
    response.Identifier = BytesIO(b"failed UIDs")
    with_data_set = encode_with_pynetdicom(C_GET_RSP, response)
    other_type = encode_with_pynetdicom(C_STORE_RSP, make_primitive(C_STORE, MessageIDBeingRespondedTo=1, Status=0))
    assert list(map(decode_get_response, [truncated, with_data_set, other_type, b""])) == [None] * 4
