"""The version of cxrd, and its DICOM implementation identification (PS3.7 D.3.3.2)."""

from importlib.metadata import version

from cxrd_models import MANUFACTURER

VERSION = version("cxrd")
IMPLEMENTATION_CLASS_UID = "2.25.306843468570841503015623692168059722577"
IMPLEMENTATION_VERSION_NAME = f"{MANUFACTURER}_{VERSION}"[:16]  # the maximum length of VR SH
# The Message ID of each C-MOVE request. An archive repeats it in its C-STORE requests, by which the daemon recognises
# an object that `cxrd retrieve` has requested. Other clients count from 1.
RETRIEVAL_MESSAGE_ID = 0xC8D0
