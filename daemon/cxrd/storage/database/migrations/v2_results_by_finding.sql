-- The convert_* and extract_* functions are defined in v2_results_by_finding.py.
DROP TRIGGER film_came;
DROP TRIGGER film_changed;
DROP TRIGGER study_went_live;
DROP TRIGGER film_may_match;
DROP TRIGGER dictation_came_or_went;
DROP TRIGGER dictation_moved;
DROP TRIGGER study_changed;
DROP VIEW starts;

-- SQLite cannot rename an index, so these are created again below.
DROP INDEX films_queue;
DROP INDEX films_failed;
DROP INDEX films_of_study;
DROP INDEX films_by_uid;
DROP INDEX films_by_study_uid;
DROP INDEX films_by_accession;
DROP INDEX dictations_due;
DROP INDEX dictations_of_study;
DROP INDEX dictations_set_aside;
DROP INDEX dictations_alone;
DROP INDEX sources_of_film;
DROP INDEX sources_of_dictation;
DROP INDEX events_of_study;
DROP INDEX events_of_dictation;
DROP INDEX events_starts;

ALTER TABLE films RENAME TO instances;
ALTER TABLE instances RENAME signature TO stat_fingerprint;
ALTER TABLE instances RENAME subject TO identifiers;
ALTER TABLE instances RENAME clashes_with TO conflicting_instance_id;
ALTER TABLE instances RENAME frontal TO is_frontal;
ALTER TABLE instances RENAME dismissed TO is_dismissed;
ALTER TABLE instances RENAME live TO high_priority;
ALTER TABLE instances RENAME turn TO queue_position;
ALTER TABLE instances RENAME crashes TO crash_count;
UPDATE instances SET identifiers = convert_identifiers(identifiers), analysis = convert_analysis(analysis)
WHERE identifiers IS NOT NULL OR analysis IS NOT NULL;
CREATE INDEX instances_queued ON instances (high_priority DESC, queue_position, id)
    WHERE status = 'queued' AND path IS NOT NULL;
CREATE INDEX instances_failed ON instances (study_id) WHERE status = 'failed' AND NOT is_dismissed;
CREATE INDEX instances_by_study ON instances (study_id, status);
CREATE INDEX instances_by_uid ON instances (sop_instance_uid);
CREATE INDEX instances_by_study_uid ON instances (study_instance_uid, patient_id);
CREATE INDEX instances_by_accession ON instances (accession_number, patient_id);

ALTER TABLE dictations RENAME present TO is_active;
ALTER TABLE dictations RENAME subject TO identifiers;
ALTER TABLE dictations RENAME version TO content;
ALTER TABLE dictations RENAME final TO is_final;
ALTER TABLE dictations RENAME due TO match_pending;
ALTER TABLE dictations RENAME fate TO status;
ALTER TABLE dictations ADD status_detail TEXT;
UPDATE dictations SET
    identifiers = convert_identifiers(identifiers),
    content = convert_dictation_content(content),
    status_detail = extract_status_detail(status, reason),
    status = CASE status
        WHEN 'BY_DEVICE' THEN 'DEVICE_AUTHORED'
        WHEN 'WITHDRAWN' THEN 'INACTIVE'
        WHEN 'OTHER_ID' THEN 'IDENTIFIER_CONFLICT'
        WHEN 'OTHER_PERSON' THEN 'DEMOGRAPHICS_CONFLICT'
        WHEN 'JOINED' THEN 'MATCHED'
        WHEN 'DECLINED' THEN 'REJECTED'
        WHEN 'SET_ASIDE' THEN 'FAILED'
        WHEN 'GIVEN_UP' THEN 'DISMISSED'
        WHEN 'NO_FILM' THEN 'NO_SCORED_INSTANCE'
        WHEN 'LONE_ADDENDUM' THEN 'ORPHAN_ADDENDUM'
        WHEN 'ENDED' THEN 'SUPERSEDED_BY_FINAL'
        ELSE status END;
CREATE INDEX dictations_match_pending ON dictations (id) WHERE match_pending;
CREATE INDEX dictations_by_study ON dictations (study_id);
CREATE INDEX dictations_failed ON dictations (study_id) WHERE status = 'FAILED';
CREATE INDEX dictations_unmatched ON dictations (status, received_at) WHERE study_id IS NULL AND digest IS NOT NULL;

ALTER TABLE sources RENAME TO input_files;
ALTER TABLE input_files RENAME location TO resolved_path;
ALTER TABLE input_files RENAME spelling TO input_path;
ALTER TABLE input_files RENAME signature TO stat_fingerprint;
ALTER TABLE input_files RENAME film_id TO instance_id;
CREATE INDEX input_files_by_instance ON input_files (instance_id) WHERE input_path IS NOT NULL;
CREATE INDEX input_files_by_dictation ON input_files (dictation_id) WHERE input_path IS NOT NULL;

ALTER TABLE lines RENAME TO batch_results;
ALTER TABLE batch_results RENAME location TO resolved_path;
ALTER TABLE batch_results RENAME text TO json_line;
ALTER TABLE batch_results RENAME positive TO is_positive;

ALTER TABLE reports RENAME film_id TO instance_id;

ALTER TABLE events RENAME TO audit_events;
ALTER TABLE audit_events RENAME at TO occurred_at;
ALTER TABLE audit_events RENAME event TO event_type;
ALTER TABLE audit_events RENAME film_id TO instance_id;
ALTER TABLE audit_events RENAME party TO actor;
ALTER TABLE audit_events RENAME address TO actor_address;
CREATE INDEX audit_events_by_study ON audit_events (study_id) WHERE study_id IS NOT NULL;
CREATE INDEX audit_events_by_dictation ON audit_events (dictation_id) WHERE dictation_id IS NOT NULL;
CREATE INDEX audit_events_starts ON audit_events (id) WHERE event_type IN ('started', 'started in shadow mode');

ALTER TABLE doomed RENAME TO pending_deletions;

ALTER TABLE faults RENAME TO component_errors;
ALTER TABLE component_errors RENAME part TO component;
ALTER TABLE component_errors RENAME fault TO message;
ALTER TABLE component_errors RENAME since TO started_at;

CREATE TABLE study_findings (
    study_id INTEGER NOT NULL REFERENCES studies,
    finding TEXT NOT NULL,
    position INTEGER NOT NULL,
    score REAL,
    threshold REAL,
    is_positive INTEGER NOT NULL,
    PRIMARY KEY (study_id, finding)
) WITHOUT ROWID;
INSERT INTO study_findings
SELECT id, 'Pneumonia', 0, score, threshold, score >= threshold FROM studies WHERE score IS NOT NULL;
INSERT INTO study_findings
SELECT studies.id, names.value, names.key + 1, NULL, NULL, 1
FROM studies, json_each(convert_finding_names(observations)) AS names WHERE observations != '';

-- The remaining tables change a constraint or a key, which SQLite can do only by copying them.
CREATE TABLE new_studies (
    id INTEGER PRIMARY KEY,
    study_key TEXT UNIQUE,
    patient_id TEXT,
    accession_number TEXT,
    state TEXT NOT NULL DEFAULT 'analysis_pending'
        CHECK (state IN ('analysis_pending', 'report_pending', 'up_to_date')),
    last_event_at REAL NOT NULL DEFAULT 0,
    high_priority INTEGER NOT NULL DEFAULT 0,
    delivery_requested INTEGER NOT NULL DEFAULT 0,
    is_suppressed INTEGER NOT NULL DEFAULT 0,
    revision INTEGER NOT NULL DEFAULT 0,
    instance_id INTEGER REFERENCES instances,
    bundle_id TEXT,
    dictation_key TEXT,
    dictation_id INTEGER REFERENCES dictations,
    dictation_error TEXT,
    draft TEXT,
    is_positive INTEGER,
    crash_count INTEGER NOT NULL DEFAULT 0,
    queue_position REAL NOT NULL DEFAULT 0,
    received_at REAL NOT NULL DEFAULT 0,
    study_date TEXT,
    result_expected INTEGER NOT NULL DEFAULT 0,
    worklist_group INTEGER AS (CASE
        WHEN is_positive THEN 0 WHEN state != 'up_to_date' THEN 2 WHEN is_positive IS NOT NULL THEN 3
        WHEN result_expected THEN 1 ELSE 4 END) STORED
);
INSERT INTO new_studies
SELECT id, key, patient_id, accession_number,
       CASE state WHEN 'waiting' THEN 'analysis_pending' WHEN 'ready' THEN 'report_pending' ELSE 'up_to_date' END,
       changed_at, live, wanted, withheld, revision, film_id, bundle_id, findings_key, dictation_id, declined, draft,
       score >= threshold, crashes, turn, received_at,
       -- Format 1 could hold a date that does not exist, such as 30 February.
       CASE WHEN day >= '0001' AND date(day, '+0 days') = day THEN day
            ELSE date(received_at, 'unixepoch', 'localtime') END,
       awaited
FROM studies;
DROP TABLE studies;
ALTER TABLE new_studies RENAME TO studies;
CREATE INDEX studies_worklist ON studies (worklist_group, study_date DESC, received_at DESC);
CREATE INDEX studies_report_pending ON studies (high_priority DESC, queue_position, id) WHERE state = 'report_pending';
CREATE INDEX studies_by_last_event ON studies (last_event_at);
CREATE INDEX studies_retained ON studies (is_suppressed, last_event_at) WHERE study_key IS NOT NULL;

CREATE TABLE new_outbox (
    destination TEXT NOT NULL,
    report_id INTEGER NOT NULL REFERENCES reports,
    state TEXT NOT NULL DEFAULT 'pending'
        CHECK (state IN ('pending', 'delivered', 'dead_lettered', 'superseded', 'dismissed')),
    enqueued_at REAL NOT NULL,
    high_priority INTEGER NOT NULL,
    due_at REAL NOT NULL DEFAULT 0,
    attempt_count INTEGER NOT NULL DEFAULT 0,
    rejection_count INTEGER NOT NULL DEFAULT 0,
    detail TEXT,
    responded_at REAL,
    PRIMARY KEY (report_id, destination)
);
INSERT INTO new_outbox
SELECT destination, report_id, CASE state WHEN 'parked' THEN 'dead_lettered' ELSE state END, posted_at, live, due_at,
       tries, refusals, detail, answered_at
FROM outbox;
DROP TABLE outbox;
ALTER TABLE new_outbox RENAME TO outbox;
CREATE INDEX outbox_pending ON outbox (destination, high_priority, due_at, report_id) WHERE state = 'pending';
CREATE INDEX outbox_by_state ON outbox (state, destination, responded_at);

CREATE TABLE new_labels (
    instance_id INTEGER NOT NULL REFERENCES instances,
    finding TEXT NOT NULL,
    digest TEXT NOT NULL,
    bundle_id TEXT NOT NULL,
    predicted_positive INTEGER NOT NULL,
    agrees INTEGER NOT NULL,
    reader TEXT NOT NULL,
    labelled_at REAL NOT NULL,
    is_exported INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (instance_id, finding)
);
INSERT INTO new_labels
SELECT film_id, 'Pneumonia', digest, bundle_id, called, agrees, reader, at, exported FROM labels;
DROP TABLE labels;
ALTER TABLE new_labels RENAME TO labels;
CREATE INDEX labels_unexported ON labels (instance_id) WHERE NOT is_exported;
