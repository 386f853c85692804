"""Generate what is sent for one study: films, dictations and at most one correction."""

from dataclasses import dataclass, replace
from enum import StrEnum, auto

IMAGE_COUNT = 32  # distinct pixel arrays, each with its own score


class InputKind(StrEnum):
    FRONTAL = auto()
    LATERAL = auto()
    CRASHING = auto()  # a frontal film on which the worker segfaults
    SR_DICTATION = auto()
    HL7_DICTATION = auto()
    # Corrections. The first four have the `uid` or `target_uid` of a frontal film.
    REJECTION_NOTE = auto()
    EXPIRY_NOTE = auto()  # a rejection note that withdraws nothing
    MOVED_FILM = auto()
    RENAMED_FILM = auto()
    MERGE = auto()
    NAME_UPDATE = auto()
    WITHDRAW_COMMAND = auto()
    RETRACTION = auto()
    UNATTRIBUTED_TEXT = auto()  # from another application, and newer than every dictation
    FINAL_REPORT = auto()
    EARLY_FINAL_REPORT = auto()  # acknowledged before the first film is sent


class Channel(StrEnum):
    C_STORE = "C-STORE"
    STOW_RS = "STOW-RS"
    DIRECTORY = "directory"
    MLLP = "MLLP"
    COMMAND = "command"


DICTATION_KINDS = (InputKind.SR_DICTATION, InputKind.HL7_DICTATION)
TEXT_KINDS = (
    *DICTATION_KINDS,
    *(InputKind.RETRACTION, InputKind.UNATTRIBUTED_TEXT, InputKind.FINAL_REPORT, InputKind.EARLY_FINAL_REPORT),
)
CORRECTION_KINDS = tuple(InputKind)[tuple(InputKind).index(InputKind.REJECTION_NOTE) :]
# The result of these depends on their order of arrival, so each transfer of their study waits for the previous one.
_ORDERED_KINDS = (
    InputKind.MOVED_FILM,
    InputKind.RENAMED_FILM,
    InputKind.WITHDRAW_COMMAND,
    InputKind.EARLY_FINAL_REPORT,
)
_HL7_KINDS = (
    *(InputKind.HL7_DICTATION, InputKind.MERGE, InputKind.NAME_UPDATE, InputKind.RETRACTION),
    *(InputKind.UNATTRIBUTED_TEXT, InputKind.FINAL_REPORT, InputKind.EARLY_FINAL_REPORT),
)
_DICOM_CHANNEL_WEIGHTS = {Channel.C_STORE: 68, Channel.STOW_RS: 20, Channel.DIRECTORY: 12}
_NEWEST_VERSION = 9


@dataclass(frozen=True)
class ScenarioInput:
    """An object, a message or a command.

    A film has an `image_index`. Text has a `finding`, and a `version` that orders it in its study. `identity_change`
    is the correction whose new patient ID or name it carries. A moved film has a negative `study_index`.
    """

    study_index: int
    kind: InputKind
    uid: str
    image_index: int = 0
    finding: str = ""
    version: int = 1
    target_uid: str = ""
    identity_change: InputKind | None = None


@dataclass(frozen=True)
class Transfer:
    """Inputs that are sent over one connection, written to the watched directory, or run as a command."""

    study_index: int
    inputs: tuple[ScenarioInput, ...]
    channel: Channel = Channel.C_STORE
    is_interrupted: bool = False  # the first attempt loses its connection in the middle of an input
    is_ordered: bool = False  # it starts only when the study's previous transfer has been acknowledged


def get_other_study_index(study_index):
    """Map a study to the one that its film is moved to, and back."""
    return -study_index - 1


def generate_transfers(rng, study_index, correction_kind, *, has_crashing_image):
    """Return one study's transfers. Their inputs are in random order, sometimes with a duplicate."""
    inputs = _generate_inputs(rng, study_index, correction_kind, has_crashing_image=has_crashing_image)
    correction = _generate_correction(rng, inputs, correction_kind) if correction_kind else None
    is_ordered = correction_kind in _ORDERED_KINDS
    if correction and not is_ordered:
        inputs.append(correction)
    rng.shuffle(inputs)
    duplicate = rng.choice(inputs)
    if rng.random() < 0.1:
        inputs.append(duplicate)
    if is_ordered:
        inputs.insert(0 if correction_kind is InputKind.EARLY_FINAL_REPORT else len(inputs), correction)

    transfers = []
    for item in inputs:
        channel = _select_channel(rng, item.kind, is_ordered=is_ordered)
        previous = transfers[-1] if transfers else None
        can_join = previous and previous.channel in _DICOM_CHANNEL_WEIGHTS and channel in _DICOM_CHANNEL_WEIGHTS
        if can_join and rng.random() < 0.5:
            transfers[-1] = replace(previous, inputs=(*previous.inputs, item))
        else:
            transfers.append(Transfer(study_index, (item,), channel, rng.random() < 0.05, is_ordered))
    return transfers


def _select_channel(rng, kind, *, is_ordered):
    if kind in _HL7_KINDS:
        return Channel.MLLP
    if kind is InputKind.WITHDRAW_COMMAND:
        return Channel.COMMAND
    (channel,) = rng.choices(list(_DICOM_CHANNEL_WEIGHTS), _DICOM_CHANNEL_WEIGHTS.values())
    return Channel.C_STORE if is_ordered and channel is Channel.DIRECTORY else channel  # a file is not acknowledged


def _generate_uid(rng):
    return f"2.25.{rng.getrandbits(120)}"


def _generate_finding(rng):
    side, lobe = rng.choice(["left", "right"]), rng.choice(["upper", "lower"])
    return f"{rng.randrange(3, 90)} mm nodule in the {side} {lobe} lobe"


def _generate_inputs(rng, study_index, correction_kind, *, has_crashing_image):
    """Return the films, frontal ones first, and the dictations. A study that is corrected has what that needs."""

    def make_input(kind, **fields):
        return ScenarioInput(study_index, kind, _generate_uid(rng), **fields)

    (frontal_count,) = rng.choices([0, 1, 2, 3], weights=[0, 50, 35, 15] if correction_kind else [2, 68, 20, 10])
    image_indices = rng.sample(range(IMAGE_COUNT), frontal_count)
    inputs = [make_input(InputKind.FRONTAL, image_index=image_index) for image_index in image_indices]
    if not inputs or rng.random() < 0.2:
        inputs.append(make_input(InputKind.LATERAL))
    if has_crashing_image:
        inputs.append(make_input(InputKind.CRASHING))
    changes_identity = correction_kind in (InputKind.MERGE, InputKind.NAME_UPDATE, InputKind.RENAMED_FILM)
    needs_text = changes_identity or correction_kind in (InputKind.RETRACTION, InputKind.EARLY_FINAL_REPORT)
    (version_count,) = rng.choices([0, 1, 2], weights=[0, 2, 1] if needs_text else [65, 24, 11])
    for version in range(1, version_count + 1):
        identity_change = correction_kind if changes_identity and rng.random() < 0.7 else None
        fields = {"finding": _generate_finding(rng), "version": 2 * version, "identity_change": identity_change}
        inputs.append(make_input(rng.choice(DICTATION_KINDS), **fields))
    return inputs


def _generate_correction(rng, inputs, kind):
    film = inputs[0]
    match kind:
        case InputKind.MOVED_FILM:
            return replace(film, kind=kind, study_index=get_other_study_index(film.study_index))
        case InputKind.RENAMED_FILM:
            return replace(film, kind=kind, identity_change=kind)
        case InputKind.REJECTION_NOTE | InputKind.EXPIRY_NOTE:
            fields = {"target_uid": film.uid, "version": rng.randrange(3)}  # selects the document title
        case InputKind.MERGE | InputKind.NAME_UPDATE:
            fields = {"identity_change": kind}
        case InputKind.RETRACTION:
            fields = {"version": rng.choice([3, 5])}  # after the first or the second dictation
        case _:
            fields = {"finding": _generate_finding(rng), "version": _NEWEST_VERSION - rng.randrange(2)}
    return ScenarioInput(film.study_index, kind, _generate_uid(rng), **fields)
