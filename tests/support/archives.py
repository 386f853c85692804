"""Archives for `cxrd retrieve`: a scriptable one in this process, and DCMTK's dcmqrscp."""

import socket
import subprocess
from contextlib import closing
from fnmatch import fnmatchcase
from http.client import HTTPConnection
from io import BytesIO
from pathlib import Path

from pydicom import Dataset, dcmread, uid
from pynetdicom import AE, build_context, evt, sop_class

from tests.support.dicom_peers import find_free_port
from tests.support.images import make_chest_film, make_chest_pixels, save_dataset
from tests.support.processes import TIMEOUT_S, wait_until
from tests.support.requirements import require_program, skip_or_fail

FIND_MODEL = sop_class.StudyRootQueryRetrieveInformationModelFind
GET_MODEL = sop_class.StudyRootQueryRetrieveInformationModelGet
MOVE_MODEL = sop_class.StudyRootQueryRetrieveInformationModelMove
_DICOMWEB_PLUGIN_PATH = Path("/usr/share/orthanc/plugins/libOrthancDicomWeb.so")
_REQUIRED_KEYWORDS = ("StudyInstanceUID", "StudyDate", "StudyTime", "AccessionNumber", "PatientID")
_STORAGE_CLASSES = (uid.ComputedRadiographyImageStorage, uid.BasicTextSRStorage, uid.KeyObjectSelectionDocumentStorage)
_PIXELS = make_chest_pixels(size=8)
_PENDING = 0xFF00


def make_study_film(number, **attributes):
    """Return a tiny film of the study with the UID `1.2.{number}`, dated 2024-05-06 by default."""
    return make_chest_film(number, pixels=_PIXELS, **{"StudyInstanceUID": f"1.2.{number}"} | attributes)


def build_archive(port, **settings):
    return {"name": "main", "ae_title": "PACS", "host": "127.0.0.1", "port": port} | settings


def list_retrieved_uids(directory):
    return sorted(dcmread(path).SOPInstanceUID for path in directory.glob("*/*.dcm"))


def list_uids(*datasets):
    return sorted(dataset.SOPInstanceUID for dataset in datasets)


def is_key_match(keyword, key, value):
    """Apply the range and wildcard matching of PS3.4 C.2.2.2, except that an empty value matches only an empty key."""
    if keyword in ("StudyDate", "StudyTime") and "-" in key:
        start, end = key.split("-")
        return bool(value) and start <= value <= (end or "A")
    return not key or fnmatchcase(value, key)


def get_dicomweb_settings():
    """Return the Orthanc settings that serve DICOMweb at /dicom-web."""
    if not _DICOMWEB_PLUGIN_PATH.exists():
        skip_or_fail("orthanc-dicomweb is not installed")
    return {"Plugins": [str(_DICOMWEB_PLUGIN_PATH)]}


def upload_to_orthanc(orthanc, datasets):
    with closing(HTTPConnection("127.0.0.1", orthanc.http_port, timeout=TIMEOUT_S)) as connection:
        for dataset in datasets:
            buffer = BytesIO()
            dataset.save_as(buffer, enforce_file_format=True)
            connection.request("POST", "/instances", buffer.getvalue())
            with connection.getresponse() as response:
                assert response.status == 200, response.read()
                response.read()


class FakeArchive:
    """A Query/Retrieve SCP on loopback that supports only the required keys.

    `before_send` is called with the event and each data set. It returns the data set to send, or a final status.
    `requests` holds the identifier of each C-GET and C-MOVE.
    """

    def __init__(self, datasets, *, models=(FIND_MODEL, GET_MODEL, MOVE_MODEL), tls=None):
        self.datasets = list(datasets)
        self.before_send = lambda event, dataset: dataset
        self.move_port = None
        self.move_options = {}
        self.requests = []
        self.requestors = []
        self.entity = AE("PACS")
        for model in models:
            self.entity.add_supported_context(model)
        for class_uid in _STORAGE_CLASSES:
            self.entity.add_supported_context(class_uid, scu_role=False, scp_role=True)
        handlers = [
            (evt.EVT_CONN_OPEN, _disable_nagle),
            (evt.EVT_REQUESTED, lambda event: self.requestors.append(event.assoc.requestor)),
            (evt.EVT_C_FIND, self._on_find),
            (evt.EVT_C_GET, self._on_get),
            (evt.EVT_C_MOVE, self._on_move),
        ]
        self._server = self.entity.start_server(("127.0.0.1", 0), False, tls, handlers)
        self.port = self._server.server_address[1]

    def close(self):
        if self._server.socket.fileno() >= 0:
            socket.socket.shutdown(self._server.socket, socket.SHUT_RDWR)  # ends the accept loop's poll
            self.entity.shutdown()

    def _list_matches(self, identifier):
        keys = {keyword: str(identifier.get(keyword) or "") for keyword in (*_REQUIRED_KEYWORDS, "SeriesInstanceUID")}
        return [
            dataset
            for dataset in self.datasets
            if all(is_key_match(keyword, key, dataset.get(keyword, "")) for keyword, key in keys.items())
        ]

    def _on_find(self, event):
        is_study_level = event.identifier.QueryRetrieveLevel == "STUDY"
        keywords = _REQUIRED_KEYWORDS if is_study_level else ("SeriesInstanceUID", "Modality")
        for dataset in {match.get(keywords[0]): match for match in self._list_matches(event.identifier)}.values():
            yield _PENDING, Dataset({dataset[keyword].tag: dataset[keyword] for keyword in keywords})

    def _on_get(self, event):
        self.requests.append(event.identifier)
        datasets = self._list_matches(event.identifier)
        yield len(datasets)
        for dataset in datasets:
            result = self.before_send(event, dataset)
            yield (result, None) if isinstance(result, int) else (_PENDING, result)

    def _on_move(self, event):
        contexts = [build_context(class_uid) for class_uid in {dataset.SOPClassUID for dataset in self.datasets}]
        options = {"contexts": contexts, "evt_handlers": [(evt.EVT_CONN_OPEN, _disable_nagle)], **self.move_options}
        yield ("127.0.0.1", self.move_port, options) if self.move_port else (None, None)
        yield from self._on_get(event)


def _disable_nagle(event):
    event.assoc.dul.socket.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


class Dcmqrscp:
    """DCMTK's archive, with the AE title PACS. It listens on every address, so start it inside `isolate_network`.

    It moves to the AE title CXRD at `move_port`.
    """

    def __init__(self, directory, datasets):
        self.port, self.move_port = find_free_port(), find_free_port()
        paths = [save_dataset(dataset, directory / f"{index}.dcm") for index, dataset in enumerate(datasets)]
        subprocess.run([require_program("dcmqridx"), directory, *paths], check=True, timeout=TIMEOUT_S)
        config_path = directory / "dcmqrscp.cfg"
        config_path.write_text(
            f"NetworkTCPPort = {self.port}\nMaxPDUSize = 16384\nMaxAssociations = 16\n"
            f"HostTable BEGIN\ncxrd = (CXRD, localhost, {self.move_port})\nHostTable END\n"
            f"VendorTable BEGIN\nVendorTable END\nAETable BEGIN\nPACS {directory} R (500, 1024mb) ANY\nAETable END\n"
        )
        self._process = subprocess.Popen([require_program("dcmqrscp"), "--quiet", "--config", config_path])
        wait_until(self._is_listening)

    def close(self):
        self._process.kill()
        self._process.wait()

    def _is_listening(self):
        assert self._process.poll() is None, f"dcmqrscp exited with status {self._process.returncode}"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0
