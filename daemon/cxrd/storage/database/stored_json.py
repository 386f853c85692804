"""The JSON that is stored in database columns.

Keys are explicit, so renaming a dataclass field does not change the format. Changing a key needs a migration.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from cxrd_models.errors import SetupError
from cxrd_models.results import (
    Analysis,
    Draft,
    FindingsOrigin,
    ModelIdentity,
    Population,
    Provenance,
    Region,
    Score,
    Sentence,
)

_Object = Mapping[str, Any]


class _StrictObject(dict[str, Any]):
    def __missing__(self, key: str) -> NoReturn:
        raise SetupError(f"a JSON value in the database lacks the key {key!r}; the database is damaged")


_DECODER = json.JSONDecoder(object_hook=_StrictObject)


def dump_json(fields: _Object) -> str:
    return json.dumps(fields, ensure_ascii=False, separators=(",", ":"))


def load_json(text: str) -> _Object:
    """Parse a stored object. Looking up a missing key in it raises SetupError, so no field gets a default."""
    fields: _Object = _DECODER.decode(text)
    return fields


def dump_draft(draft: Draft) -> str:
    return dump_json(_encode_draft(draft))


def load_draft(text: str) -> Draft:
    return _decode_draft(load_json(text))


def dump_regions(regions: Iterable[Region]) -> str:
    return json.dumps([_encode_region(region) for region in regions], separators=(",", ":"))


def load_regions(text: str) -> tuple[Region, ...]:
    return tuple(map(_decode_region, _DECODER.decode(text)))


def dump_analysis(analysis: Analysis) -> str:
    """Encode one film's analysis. The fields that only a study's combined result has are not stored."""
    return dump_json(
        {
            "scores": {finding: _encode_score(score) if score else None for finding, score in analysis.scores.items()},
            "draft": _encode_draft(analysis.draft),
            "provenance": _encode_provenance(analysis.provenance),
            "notes": analysis.notes,
            "population": analysis.population,
            "age_known": analysis.age_known,
            "augmentation_count": analysis.views,
            "description": dict(analysis.description),
        }
    )


def load_analysis(text: str) -> Analysis:
    fields = load_json(text)
    return Analysis(
        scores={
            finding: None if score is None else _decode_score(score) for finding, score in fields["scores"].items()
        },
        draft=_decode_draft(fields["draft"]),
        provenance=_decode_provenance(fields["provenance"]),
        notes=tuple(fields["notes"]),
        population=Population(fields["population"]),
        age_known=fields["age_known"],
        views=fields["augmentation_count"],
        description=dict(fields["description"]),
    )


def _encode_score(score: Score) -> _Object:
    return {
        "value": float(score.value),
        "threshold": float(score.threshold),
        "calibrated": score.calibrated,
        "regions": [_encode_region(region) for region in score.regions],
    }


def _decode_score(fields: _Object) -> Score:
    regions = tuple(map(_decode_region, fields["regions"]))
    return Score(fields["value"], fields["threshold"], fields["calibrated"], regions)


def _encode_region(region: Region) -> _Object:
    return {"box": [float(fraction) for fraction in region.box], "side": region.side, "zone": region.zone}


def _decode_region(fields: _Object) -> Region:
    return Region(tuple(fields["box"]), fields["side"], fields["zone"])


def encode_origin(origin: FindingsOrigin | None) -> _Object | None:
    return {"application": origin.application, "is_dictated": origin.is_dictated} if origin else None


def decode_origin(fields: _Object | None) -> FindingsOrigin | None:
    return FindingsOrigin(fields["application"], fields["is_dictated"]) if fields else None


def _encode_draft(draft: Draft) -> _Object:
    return {
        "impression": draft.impression,
        "sentences": [
            {"text": sentence.text, "source": sentence.source, "evidence": sentence.evidence}
            for sentence in draft.sentences
        ],
        "guard_changed": draft.guard_changed,
        "examples": draft.examples,
        "from_findings": draft.from_findings,
        "disagreements": draft.disagreements,
        "notes": draft.notes,
        "findings_origin": encode_origin(draft.findings_origin),
    }


def _decode_draft(fields: _Object) -> Draft:
    return Draft(
        impression=fields["impression"],
        sentences=tuple(
            Sentence(sentence["text"], sentence["source"], tuple(sentence["evidence"]))
            for sentence in fields["sentences"]
        ),
        guard_changed=fields["guard_changed"],
        examples=tuple(fields["examples"]),
        from_findings=fields["from_findings"],
        disagreements=tuple(fields["disagreements"]),
        notes=tuple(fields["notes"]),
        findings_origin=decode_origin(fields["findings_origin"]),
    )


def _encode_provenance(provenance: Provenance) -> _Object:
    return {
        "bundle_id": provenance.bundle_id,
        "recipe": provenance.recipe,
        "scorer": _encode_model(provenance.scorer),
        "drafter": _encode_model(provenance.drafter),
        "caveat": provenance.caveat,
    }


def _decode_provenance(fields: _Object) -> Provenance:
    return Provenance(
        bundle_id=fields["bundle_id"],
        recipe=fields["recipe"],
        scorer=_decode_model(fields["scorer"]),
        drafter=_decode_model(fields["drafter"]),
        caveat=fields["caveat"],
    )


def _encode_model(model: ModelIdentity) -> _Object:
    return {"name": model.name, "manufacturer": model.manufacturer, "digest": model.digest}


def _decode_model(fields: _Object) -> ModelIdentity:
    return ModelIdentity(fields["name"], fields["manufacturer"], fields["digest"])
