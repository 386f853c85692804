-- The convert_* functions are defined in v3_corrections.py.
ALTER TABLE studies ADD patient_issuers TEXT NOT NULL DEFAULT '{}';
ALTER TABLE studies ADD study_instance_uid TEXT;
ALTER TABLE studies ADD has_merged_patient INTEGER NOT NULL DEFAULT 0;
ALTER TABLE studies ADD demographics TEXT;
ALTER TABLE studies ADD merged_into_id INTEGER REFERENCES studies;
ALTER TABLE studies ADD input_version INTEGER NOT NULL DEFAULT 0;
ALTER TABLE studies ADD is_delivery_held INTEGER NOT NULL DEFAULT 0;
ALTER TABLE studies ADD is_revision_required INTEGER NOT NULL DEFAULT 0;
ALTER TABLE studies ADD corrected_revision INTEGER NOT NULL DEFAULT 0;
ALTER TABLE studies ADD unanalysed_frontal_count INTEGER NOT NULL DEFAULT 0;
ALTER TABLE studies ADD withdrawal TEXT;
ALTER TABLE studies ADD alert TEXT;
ALTER TABLE studies ADD is_too_old INTEGER NOT NULL DEFAULT 0;
ALTER TABLE studies ADD is_identity_outdated INTEGER NOT NULL DEFAULT 0;
ALTER TABLE studies ADD patient_sex TEXT;
ALTER TABLE studies ADD name_key TEXT;
ALTER TABLE studies ADD primary_score REAL;
ALTER TABLE studies ADD has_positive_finding INTEGER NOT NULL DEFAULT 0;
ALTER TABLE studies ADD is_stat INTEGER NOT NULL DEFAULT 0;
ALTER TABLE studies ADD critical_findings TEXT;
ALTER TABLE studies ADD worklist_rank INTEGER AS (
    256 * (critical_findings IS NOT NULL)
    + 128 * (is_stat AND worklist_group != 4)
    + 64 * has_positive_finding
    + 32 * (worklist_group = 1 OR unanalysed_frontal_count > 0)
    + 16 * (worklist_group = 2 AND NOT has_positive_finding)
    + 8 * (worklist_group = 3 AND NOT has_positive_finding AND critical_findings IS NULL)
    + 4 * (worklist_group = 4 AND withdrawal IS NULL)
    + 2 * (worklist_group = 4 AND withdrawal IS NOT NULL)
    + (is_positive IS NOT NULL AND study_key IS NOT NULL));
UPDATE studies SET
    draft = convert_draft(draft),
    name_key = convert_name_key((
        SELECT identifiers FROM instances WHERE study_id = studies.id AND identifiers IS NOT NULL ORDER BY id DESC)),
    primary_score = (SELECT score FROM study_findings WHERE study_id = studies.id AND finding = 'Pneumonia'),
    has_positive_finding = EXISTS (SELECT 1 FROM study_findings WHERE study_id = studies.id AND is_positive),
    (study_instance_uid, patient_issuers) = (
        SELECT max(study_instance_uid), convert_patient_issuers(max(identifiers))
        FROM instances WHERE study_id = studies.id);
DROP INDEX studies_worklist;
CREATE INDEX studies_worklist ON studies (worklist_rank, study_date, received_at) WHERE merged_into_id IS NULL;
CREATE INDEX studies_by_name ON studies (name_key, received_at, worklist_rank) WHERE merged_into_id IS NULL;
CREATE INDEX studies_by_score ON studies (primary_score, received_at, worklist_rank) WHERE merged_into_id IS NULL;
CREATE INDEX studies_by_date ON studies (study_date, received_at, worklist_rank) WHERE merged_into_id IS NULL;
CREATE INDEX studies_by_receipt ON studies (received_at, worklist_rank, name_key, patient_id, accession_number)
    WHERE merged_into_id IS NULL;
CREATE INDEX studies_by_patient ON studies (patient_id, study_instance_uid);
CREATE INDEX studies_merged ON studies (merged_into_id) WHERE merged_into_id IS NOT NULL;
CREATE INDEX studies_alerted ON studies (id) WHERE alert IS NOT NULL;

ALTER TABLE study_findings ADD regions TEXT NOT NULL DEFAULT '[]';

ALTER TABLE instances ADD pixel_digest TEXT;
ALTER TABLE instances ADD decoded_digest TEXT;
ALTER TABLE instances ADD derivation_level INTEGER NOT NULL DEFAULT 0;
ALTER TABLE instances ADD arrival_order INTEGER NOT NULL DEFAULT 0;
ALTER TABLE instances ADD is_absent INTEGER NOT NULL DEFAULT 0;
ALTER TABLE instances ADD exclusion TEXT CHECK (exclusion IN ('rejected', 'withdrawn', 'moved', 'replaced'));
ALTER TABLE instances ADD view_position TEXT;
ALTER TABLE instances ADD original_uid TEXT;
UPDATE instances SET original_uid = sop_instance_uid;
UPDATE instances SET analysis = convert_analysis_regions(analysis) WHERE analysis IS NOT NULL;
CREATE INDEX instances_by_original_uid ON instances (original_uid, pixel_digest);
DROP INDEX instances_by_uid;
CREATE INDEX instances_by_uid ON instances (sop_instance_uid, pixel_digest);

-- A batch reads the headers of its files again, to find rejection notes, derived images and the text of final reports.
UPDATE input_files SET stat_fingerprint = NULL
WHERE instance_id IN (SELECT id FROM instances WHERE stat_fingerprint IS NOT NULL)
   OR dictation_id IS NOT NULL AND EXISTS (SELECT 1 FROM batch_results);

ALTER TABLE dictations ADD arrival_order INTEGER NOT NULL DEFAULT 0;
UPDATE dictations
SET content = json_set(content, '$.origin', json('null'), '$.is_unattested', json('false'),
                       '$.final_text', '', '$.preliminary_text', '')
WHERE content IS NOT NULL;
CREATE INDEX dictations_by_uid ON dictations (sop_instance_uid) WHERE sop_instance_uid IS NOT NULL;

ALTER TABLE reports ADD is_withdrawal INTEGER NOT NULL DEFAULT 0;
ALTER TABLE reports ADD tombstone BLOB;

UPDATE outbox SET state = 'superseded' WHERE state = 'pending' AND EXISTS (
    SELECT 1 FROM reports AS report CROSS JOIN reports AS later CROSS JOIN outbox AS successor
    WHERE report.id = outbox.report_id AND later.study_id = report.study_id AND later.revision > report.revision
      AND later.kind = report.kind AND successor.report_id = later.id AND successor.destination = outbox.destination);

-- Format 2 went on sending a draft after its study's final report. The pipeline now stops or replaces it.
UPDATE studies SET is_delivery_held = 1, state = iif(state = 'up_to_date', 'report_pending', state)
WHERE study_key IS NOT NULL AND EXISTS (SELECT 1 FROM dictations WHERE study_id = studies.id AND is_final)
  AND id IN (SELECT study_id FROM outbox CROSS JOIN reports ON reports.id = report_id
             WHERE outbox.state IN ('pending', 'dead_lettered'));

CREATE TABLE rejections (
    sop_instance_uid TEXT NOT NULL,
    study_instance_uid TEXT,
    source_study_id INTEGER NOT NULL REFERENCES studies,
    note_id INTEGER REFERENCES instances,
    reason TEXT NOT NULL
);
CREATE UNIQUE INDEX rejections_by_uid ON rejections (sop_instance_uid, note_id);
CREATE INDEX rejections_by_note ON rejections (note_id);

CREATE TABLE patient_merges (
    id INTEGER PRIMARY KEY,
    patient_id TEXT NOT NULL,
    patient_issuers TEXT NOT NULL,
    surviving_id TEXT NOT NULL,
    surviving_issuers TEXT NOT NULL,
    occurred_at REAL NOT NULL,
    is_local INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX patient_merges_by_patient ON patient_merges (patient_id);
CREATE INDEX patient_merges_by_survivor ON patient_merges (surviving_id);

CREATE TABLE patient_updates (
    id INTEGER PRIMARY KEY,
    patient_id TEXT NOT NULL,
    patient_issuers TEXT NOT NULL,
    demographics TEXT NOT NULL,
    occurred_at REAL NOT NULL,
    received_at REAL NOT NULL,
    is_local INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX patient_updates_by_patient ON patient_updates (patient_id);
CREATE INDEX patient_updates_by_age ON patient_updates (received_at);

CREATE INDEX outbox_dead_lettered ON outbox (state, destination, detail) WHERE state = 'dead_lettered';

CREATE TABLE order_priorities (
    accession_number TEXT NOT NULL,
    patient_id TEXT NOT NULL,
    patient_issuers TEXT NOT NULL,
    is_stat INTEGER NOT NULL,
    received_at REAL NOT NULL,
    PRIMARY KEY (accession_number, patient_id, patient_issuers)
);

CREATE TABLE replaced_labels (
    instance_id INTEGER NOT NULL REFERENCES instances,
    finding TEXT NOT NULL,
    digest TEXT NOT NULL,
    bundle_id TEXT NOT NULL,
    predicted_positive INTEGER NOT NULL,
    agrees INTEGER NOT NULL,
    reader TEXT NOT NULL,
    labelled_at REAL NOT NULL,
    PRIMARY KEY (instance_id, finding, reader)
);

CREATE TABLE report_comparisons (
    study_id INTEGER NOT NULL REFERENCES studies,
    finding TEXT NOT NULL,
    week TEXT NOT NULL,
    sender TEXT NOT NULL,
    outcome TEXT NOT NULL,
    evidence TEXT NOT NULL,
    is_verified INTEGER NOT NULL,
    PRIMARY KEY (study_id, finding)
) WITHOUT ROWID;
CREATE INDEX report_discrepancies ON report_comparisons (finding, outcome, week, study_id, sender)
    WHERE outcome IN ('report_only', 'model_only');

CREATE TABLE agreement_counts (
    finding TEXT NOT NULL,
    sender TEXT NOT NULL,
    week TEXT NOT NULL,
    both_positive INTEGER NOT NULL,
    both_negative INTEGER NOT NULL,
    report_only INTEGER NOT NULL,
    model_only INTEGER NOT NULL,
    uncertain INTEGER NOT NULL,
    PRIMARY KEY (finding, sender, week)
) WITHOUT ROWID;
