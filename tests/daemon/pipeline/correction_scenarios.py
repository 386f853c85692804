"""Seeded inputs that include corrections, and a model of which inputs survive them."""

from dataclasses import dataclass, replace
from pathlib import Path

from cxrd.storage.database import instance_insertion, patient_merges
from cxrd.storage.database.audit_log import Sender
from cxrd.storage.database.dictation_receipt import receive_dictation
from cxrd.storage.database.dictations import DictationContent
from cxrd.storage.database.instances import DerivationLevel, InstanceMetadata, PatientStudyIdentifiers, RejectionNote

# The first two may be merged. The third is always another person.
OLD_ID, SURVIVING_ID, OTHER_ID = "P71", "P72", "P73"
FAILING_SCORE = -1


@dataclass(frozen=True)
class Subject:
    patient_id: str
    study_uid: str

    def make_metadata(self, digest, sop_instance_uid, **fields):
        key = f"{self.patient_id} {self.study_uid}"
        identifiers = PatientStudyIdentifiers(
            self.patient_id, f"A{self.study_uid}", study_instance_uid=self.study_uid, study_key=key
        )
        name = "non_image_identifiers" if "rejection_note" in fields else "identifiers"
        return InstanceMetadata(digest, key, sop_instance_uid, self.study_uid, **{name: identifiers}, **fields)


@dataclass(frozen=True)
class Film(Subject):
    """A copy of image `number`, whose file name is its score. It arrives after the copies with a lower `copy_index`."""

    number: int
    score: float
    derivation_level: DerivationLevel
    copy_index: int = 0

    def insert_row(self, db, high_priority):
        metadata = self.make_metadata(
            f"film-{self.number}-{self.copy_index}",
            f"2.{self.number}",
            is_frontal=True,
            pixel_digest=str(self.number),
            derivation_level=self.derivation_level,
        )
        # Each copy has its own sender, so a repeat never reverses a correction.
        sender = Sender(f"SENDER{self.copy_index}", high_priority=high_priority)
        instance_insertion.insert_instance(db, metadata, Path(str(self.score)), sender)


@dataclass(frozen=True)
class Note(Subject):
    film_number: int

    def insert_row(self, db, high_priority):
        note = RejectionNote("rejected", {f"2.{self.film_number}": self.study_uid})
        metadata = self.make_metadata(f"note-{self.film_number}", f"4.{self.film_number}", rejection_note=note)
        instance_insertion.insert_instance(db, metadata, Path("note"), Sender("PACS", high_priority=high_priority))


@dataclass(frozen=True)
class Text(Subject):
    content: DictationContent

    def insert_row(self, db, high_priority):
        metadata = self.make_metadata(f"text-{self.content.written_at}", None)
        receive_dictation(db, metadata, self.content, Sender("RIS", high_priority=high_priority))


@dataclass(frozen=True)
class Merge:
    def insert_row(self, db, high_priority):
        old, surviving = PatientStudyIdentifiers(OLD_ID, ""), PatientStudyIdentifiers(SURVIVING_ID, "")
        patient_merges.merge_patient(db, old, surviving, Sender("RIS"), occurred_at=0)


def generate_inputs(rng):
    def draw_subject():
        return rng.choice([OLD_ID, OLD_ID, OLD_ID, SURVIVING_ID]), rng.choice(["1.1", "1.1", "1.2"])

    inputs = [Merge()] if rng.random() < 0.4 else []
    for number, percent in enumerate(rng.sample(range(100), rng.randint(1, 5))):
        score = FAILING_SCORE if rng.random() < 0.15 else percent / 100
        level = DerivationLevel.DERIVED_PRIMARY if rng.random() < 0.2 else DerivationLevel.ORIGINAL
        film = Film(*draw_subject(), number, score, level)
        inputs.append(film)
        if rng.random() < 0.35:
            inputs.append(replace(film, patient_id=rng.choice([OLD_ID, SURVIVING_ID, OTHER_ID]), copy_index=1))
        if rng.random() < 0.35:
            inputs.append(Note(film.patient_id, film.study_uid, number))
    for index in range(rng.randint(0, 3)):
        version = rng.choice(["report", "report", "report", "retraction", "final"])
        content = DictationContent(f"Text {index}.", version == "final", index, is_retraction=version == "retraction")
        inputs.append(Text(*draw_subject(), content))
    return inputs


def shuffle_inputs(inputs, rng):
    """Return `inputs` in a random order, in which the copies of an image keep theirs."""
    shuffled = rng.sample(inputs, len(inputs))
    for number in {film.number for film in inputs if isinstance(film, Film)}:
        indices = [index for index, film in enumerate(shuffled) if isinstance(film, Film) and film.number == number]
        for index, film in zip(
            indices, sorted((shuffled[index] for index in indices), key=lambda film: film.copy_index), strict=True
        ):
            shuffled[index] = film
    return shuffled


def resolve_patient_id(patient_id, inputs):
    return SURVIVING_ID if patient_id == OLD_ID and Merge() in inputs else patient_id


def list_surviving_inputs(inputs):
    """Return what a hospital that made no mistake would have sent."""
    resolved = [
        replace(item, patient_id=resolve_patient_id(item.patient_id, inputs)) for item in inputs if item != Merge()
    ]
    latest_copies = {film.number: film for film in resolved if isinstance(film, Film)}
    films = [
        film for film in latest_copies.values() if Note(film.patient_id, film.study_uid, film.number) not in resolved
    ]
    return [*films, *(text for text in resolved if isinstance(text, Text))]
