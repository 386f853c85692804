"""SQL conditions on a row of `instances`, which say what part the image has in its study."""

# Neither rejected, withdrawn nor moved.
IS_NOT_REMOVED = "coalesce(exclusion, 'replaced') = 'replaced'"
# Whether the row `{image}` counts. A copy gives way only to a later one that has a score.
_IS_CURRENT = """({image}.exclusion IS NULL OR {image}.exclusion = 'replaced' AND NOT EXISTS (
    SELECT 1 FROM instances AS later
    WHERE later.sop_instance_uid = {image}.sop_instance_uid AND later.pixel_digest = {image}.pixel_digest
      AND +later.study_id = {image}.study_id AND +later.status = 'scored' AND later.path IS NOT NULL
      AND (later.arrival_order, later.id) > ({image}.arrival_order, {image}.id)))"""
IS_CURRENT = _IS_CURRENT.format(image="instances")
# A derived image that a less derived one outranks, even one that has failed. A secondary image is also outranked by a
# frontal source that was declined or removed.
# The status is tested first, or each slice of a CT series would be compared with every other.
IS_COMPANION = f"""(instances.derivation_level > 0
    AND (instances.status IN ('scored', 'failed') OR instances.is_frontal IS 1) AND EXISTS (
    SELECT 1 FROM instances AS source
    WHERE source.study_id = instances.study_id AND source.derivation_level < instances.derivation_level
      AND (source.status = 'scored' AND source.path IS NOT NULL AND {_IS_CURRENT.format(image="source")}
           OR source.status = 'failed' AND source.path IS NOT NULL AND source.is_frontal IS NOT NULL
           OR instances.derivation_level > 1 AND source.is_frontal AND (
               source.status = 'skipped' AND source.path IS NOT NULL OR source.exclusion IS NOT NULL
               AND source.exclusion != 'replaced'))))"""
# An instance that the study's report may rest on.
IS_CANDIDATE = f"path IS NOT NULL AND {IS_CURRENT} AND NOT {IS_COMPANION}"
