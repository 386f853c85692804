-- The current schema, for new databases. Every change here needs a migration in migrations/.
-- Timestamps are Unix time in seconds. There are no triggers: study_state.py makes every state transition.
CREATE TABLE studies (
    id INTEGER PRIMARY KEY,
    -- That of the first instance. NULL once the study is purged, so that a later instance starts a new study.
    study_key TEXT UNIQUE,
    -- From the first instance that has them. A patient merge replaces the ID.
    patient_id TEXT,
    accession_number TEXT,
    state TEXT NOT NULL DEFAULT 'analysis_pending'
        CHECK (state IN ('analysis_pending', 'report_pending', 'up_to_date')),
    -- The time of the latest audit event, other than labelling and purging. Retention counts from it.
    last_event_at REAL NOT NULL DEFAULT 0,
    -- Whether the study's pending work goes ahead of a backlog.
    high_priority INTEGER NOT NULL DEFAULT 0,
    -- Set when an instance is scored or received again. Cleared when the reports are offered to the destinations.
    delivery_requested INTEGER NOT NULL DEFAULT 0,
    -- Whether shadow mode suppressed the delivery of the latest reports.
    is_suppressed INTEGER NOT NULL DEFAULT 0,
    -- The latest revision and its inputs. Its scores are in study_findings.
    revision INTEGER NOT NULL DEFAULT 0,
    instance_id INTEGER REFERENCES instances,
    bundle_id TEXT,
    dictation_key TEXT,
    dictation_id INTEGER REFERENCES dictations,
    -- Why the dictated findings gave no draft.
    dictation_error TEXT,
    -- The draft as JSON. NULL for a "not analysed" revision.
    draft TEXT,
    -- The primary finding's decision, copied from study_findings so that worklist_group can be indexed.
    -- NULL if the study has no score.
    is_positive INTEGER,
    -- Worker crashes while drafting or reporting, since the study was last up to date.
    crash_count INTEGER NOT NULL DEFAULT 0,
    -- The time at which the study last moved to the back of the queue, or 0.
    queue_position REAL NOT NULL DEFAULT 0,
    -- When the latest instance was received, and its Study Date in ISO 8601 (by default the date of receipt).
    received_at REAL NOT NULL DEFAULT 0,
    study_date TEXT,
    -- Whether a reader may expect a result: an instance was sent as a frontal chest image, or has failed.
    result_expected INTEGER NOT NULL DEFAULT 0,
    -- A WorklistGroup value. A negative study with pending work counts as in progress, since it may yet turn positive.
    worklist_group INTEGER AS (CASE
        WHEN is_positive THEN 0 WHEN state != 'up_to_date' THEN 2 WHEN is_positive IS NOT NULL THEN 3
        WHEN result_expected THEN 1 ELSE 4 END) STORED,
    -- JSON, by DICOM attribute. Issuer of Patient ID, patient_id and study_instance_uid identify the study.
    patient_issuers TEXT NOT NULL DEFAULT '{}',
    study_instance_uid TEXT,
    -- Whether an instance or a report of the study may carry a patient ID that a merge has retired.
    has_merged_patient INTEGER NOT NULL DEFAULT 0,
    -- The PatientDemographics that correct those of the instances, as JSON.
    demographics TEXT,
    -- The study that has absorbed this one. The row remains for its audit events.
    merged_into_id INTEGER REFERENCES studies,
    -- Incremented by each correction. A task that was planned with an older value is not committed.
    input_version INTEGER NOT NULL DEFAULT 0,
    -- Set from a correction until the study is up to date, because its queued reports may be wrong.
    is_delivery_held INTEGER NOT NULL DEFAULT 0,
    -- Set when the study absorbs another's reports, which the next revision must replace.
    is_revision_required INTEGER NOT NULL DEFAULT 0,
    -- The latest revision that took back the ones before it, or 0.
    corrected_revision INTEGER NOT NULL DEFAULT 0,
    -- The number of frontal films that the latest revision reports as not analysed beside its score.
    unanalysed_frontal_count INTEGER NOT NULL DEFAULT 0,
    -- The StudyWithdrawal as JSON, if the latest revision is a withdrawal.
    withdrawal TEXT,
    -- The name of a StudyAlert that no operator has acknowledged yet.
    alert TEXT,
    -- Whether it was older than max_study_age_days on arrival.
    is_too_old INTEGER NOT NULL DEFAULT 0,
    -- Set when a queued report has a patient ID or demographics that have since been corrected.
    is_identity_outdated INTEGER NOT NULL DEFAULT 0,
    -- Patient's Sex of the latest image that has one. NULL once the study is purged.
    patient_sex TEXT,
    -- The next five are the worklist's search and sort keys, which worklist_keys.py maintains.
    -- The current name in lower case, without accents or punctuation. NULL if it is empty or purged.
    name_key TEXT,
    primary_score REAL,
    has_positive_finding INTEGER NOT NULL DEFAULT 0,
    is_stat INTEGER NOT NULL DEFAULT 0,
    -- The critical findings of the latest report text, as JSON. NULL if there are none.
    critical_findings TEXT,
    -- A sum of WorklistFlag values. The highest is read first.
    worklist_rank INTEGER AS (
        256 * (critical_findings IS NOT NULL)
        + 128 * (is_stat AND worklist_group != 4)
        + 64 * has_positive_finding
        + 32 * (worklist_group = 1 OR unanalysed_frontal_count > 0)
        + 16 * (worklist_group = 2 AND NOT has_positive_finding)
        + 8 * (worklist_group = 3 AND NOT has_positive_finding AND critical_findings IS NULL)
        + 4 * (worklist_group = 4 AND withdrawal IS NULL)
        + 2 * (worklist_group = 4 AND withdrawal IS NOT NULL)
        + (is_positive IS NOT NULL AND study_key IS NOT NULL))
);
-- One covering index for each order of the worklist. The last also covers its search.
CREATE INDEX studies_worklist ON studies (worklist_rank, study_date, received_at) WHERE merged_into_id IS NULL;
CREATE INDEX studies_by_name ON studies (name_key, received_at, worklist_rank) WHERE merged_into_id IS NULL;
CREATE INDEX studies_by_score ON studies (primary_score, received_at, worklist_rank) WHERE merged_into_id IS NULL;
CREATE INDEX studies_by_date ON studies (study_date, received_at, worklist_rank) WHERE merged_into_id IS NULL;
CREATE INDEX studies_by_receipt ON studies (received_at, worklist_rank, name_key, patient_id, accession_number)
    WHERE merged_into_id IS NULL;
CREATE INDEX studies_by_patient ON studies (patient_id, study_instance_uid);
CREATE INDEX studies_merged ON studies (merged_into_id) WHERE merged_into_id IS NOT NULL;
CREATE INDEX studies_alerted ON studies (id) WHERE alert IS NOT NULL;
CREATE INDEX studies_report_pending ON studies (high_priority DESC, queue_position, id) WHERE state = 'report_pending';
CREATE INDEX studies_by_last_event ON studies (last_event_at);
CREATE INDEX studies_retained ON studies (is_suppressed, last_event_at) WHERE study_key IS NOT NULL;

-- The result of a study's latest revision: one row for each assessed finding.
CREATE TABLE study_findings (
    study_id INTEGER NOT NULL REFERENCES studies,
    finding TEXT NOT NULL,
    -- The display order. The primary finding is first.
    position INTEGER NOT NULL,
    -- NULL for a secondary finding of a revision migrated from format 1, which stored only the positive decisions.
    score REAL,
    threshold REAL,
    is_positive INTEGER NOT NULL,
    -- As JSON.
    regions TEXT NOT NULL DEFAULT '[]',
    PRIMARY KEY (study_id, finding)
) WITHOUT ROWID;

-- Received objects other than dictations: one row for each distinct content, however often it was received.
CREATE TABLE instances (
    id INTEGER PRIMARY KEY,
    -- NULL if the same content was received as a new instance after this one was purged.
    digest TEXT UNIQUE,
    -- Absolute, or relative to the database's directory. NULL once the instance is purged, or while it is not an
    -- input of the batch. An instance without a path does not count towards its study.
    path BLOB,
    -- For a file that is read in place: its stat fingerprint when the digest was computed.
    stat_fingerprint TEXT,
    study_id INTEGER REFERENCES studies,
    sop_instance_uid TEXT,
    study_instance_uid TEXT,
    -- What dictations are matched against. NULL for an object that is not an image.
    patient_id TEXT,
    accession_number TEXT,
    identifiers TEXT,
    -- The first instance with the same SOP Instance UID and different content.
    conflicting_instance_id INTEGER REFERENCES instances,
    status TEXT NOT NULL DEFAULT 'queued' CHECK (status IN ('queued', 'scored', 'skipped', 'failed')),
    reason TEXT,
    bundle_id TEXT,
    -- The Analysis as JSON, with its scores by finding.
    analysis TEXT,
    -- Whether it was sent as a frontal chest image. NULL for cxrd's own output and for objects that are not images.
    is_frontal INTEGER,
    -- Whether an operator dismissed it after it failed.
    is_dismissed INTEGER NOT NULL DEFAULT 0,
    queued_at REAL NOT NULL,
    -- Copied from the study while the instance is queued.
    high_priority INTEGER NOT NULL DEFAULT 0,
    -- The time at which the instance last moved to the back of the queue, or 0 for the front.
    queue_position REAL NOT NULL,
    crash_count INTEGER NOT NULL DEFAULT 0,
    -- Equal for copies of an image. NULL for other objects, and for an image received before format 3.
    pixel_digest TEXT,
    -- Of the decoded pixels, or empty if they do not decode. Computed only if another study has the SOP Instance UID.
    decoded_digest TEXT,
    -- A DerivationLevel value.
    derivation_level INTEGER NOT NULL DEFAULT 0,
    -- The ID of the audit event that made it the latest copy of its image.
    arrival_order INTEGER NOT NULL DEFAULT 0,
    -- Whether a batch run has ended its scan without finding the file. The instance then excludes no other.
    is_absent INTEGER NOT NULL DEFAULT 0,
    -- Why the image does not count. exclusions.py computes it.
    exclusion TEXT CHECK (exclusion IN ('rejected', 'withdrawn', 'moved', 'replaced')),
    -- View Position as it was sent. NULL if it is blank, and for an image received before format 3.
    view_position TEXT,
    -- The SOP Instance UID before any lossy compression that replaced it. Copies of an image share it.
    original_uid TEXT
);
CREATE INDEX instances_queued ON instances (high_priority DESC, queue_position, id)
    WHERE status = 'queued' AND path IS NOT NULL;
CREATE INDEX instances_failed ON instances (study_id) WHERE status = 'failed' AND NOT is_dismissed;
CREATE INDEX instances_by_study ON instances (study_id, status);
CREATE INDEX instances_by_uid ON instances (sop_instance_uid, pixel_digest);
CREATE INDEX instances_by_original_uid ON instances (original_uid, pixel_digest);
CREATE INDEX instances_by_study_uid ON instances (study_instance_uid, patient_id);
CREATE INDEX instances_by_accession ON instances (accession_number, patient_id);

-- The instances that a rejection note or an operator has named, received or not. Retention keeps these rows.
CREATE TABLE rejections (
    sop_instance_uid TEXT NOT NULL,
    study_instance_uid TEXT,
    -- The study of the note or of the withdrawal, which gives the patient.
    source_study_id INTEGER NOT NULL REFERENCES studies,
    -- NULL for an operator's withdrawal.
    note_id INTEGER REFERENCES instances,
    reason TEXT NOT NULL
);
CREATE UNIQUE INDEX rejections_by_uid ON rejections (sop_instance_uid, note_id);
CREATE INDEX rejections_by_note ON rejections (note_id);

-- Each merged patient ID, and the ID that replaces it now. A placeholder ID may have several rows. Retention keeps all.
CREATE TABLE patient_merges (
    id INTEGER PRIMARY KEY,
    patient_id TEXT NOT NULL,
    patient_issuers TEXT NOT NULL,
    surviving_id TEXT NOT NULL,
    surviving_issuers TEXT NOT NULL,
    occurred_at REAL NOT NULL,
    -- Whether its IDs are known to be this site's.
    is_local INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX patient_merges_by_patient ON patient_merges (patient_id);
CREATE INDEX patient_merges_by_survivor ON patient_merges (surviving_id);

-- Recent updates of demographics, for studies and older updates that arrive after them.
CREATE TABLE patient_updates (
    id INTEGER PRIMARY KEY,
    patient_id TEXT NOT NULL,
    patient_issuers TEXT NOT NULL,
    demographics TEXT NOT NULL,
    occurred_at REAL NOT NULL,
    received_at REAL NOT NULL,
    -- Whether assigning_authority selected its ID.
    is_local INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX patient_updates_by_patient ON patient_updates (patient_id);
CREATE INDEX patient_updates_by_age ON patient_updates (received_at);

-- Report text from an SR, an HL7 message or a table: one row for each distinct content.
CREATE TABLE dictations (
    id INTEGER PRIMARY KEY,
    -- NULL once the dictation is purged.
    digest TEXT UNIQUE,
    -- Where an SR was first read. The file is not read again.
    path BLOB,
    -- False while it is dismissed or not an input of the batch, which detaches it from its study.
    is_active INTEGER NOT NULL DEFAULT 1,
    received_at REAL NOT NULL,
    sop_instance_uid TEXT,
    study_instance_uid TEXT,
    patient_id TEXT,
    accession_number TEXT,
    identifiers TEXT,
    -- The DictationContent as JSON. NULL if intake rejected the dictation, or once it is purged.
    content TEXT,
    is_final INTEGER NOT NULL,
    -- True until the dictation has been matched, and again whenever the result of matching may have changed.
    match_pending INTEGER NOT NULL,
    study_id INTEGER REFERENCES studies,
    -- The name of a DictationStatus, the text shown to users, and the drafter's error message within that text.
    status TEXT NOT NULL,
    reason TEXT NOT NULL,
    status_detail TEXT,
    -- Orders the copies of an SR, as in instances.
    arrival_order INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX dictations_match_pending ON dictations (id) WHERE match_pending;
CREATE INDEX dictations_by_study ON dictations (study_id);
CREATE INDEX dictations_failed ON dictations (study_id) WHERE status = 'FAILED';
CREATE INDEX dictations_unmatched ON dictations (status, received_at) WHERE study_id IS NULL AND digest IS NOT NULL;
CREATE INDEX dictations_by_uid ON dictations (sop_instance_uid) WHERE sop_instance_uid IS NOT NULL;
CREATE INDEX dictations_by_identifiers ON dictations (accession_number, patient_id);
CREATE INDEX dictations_by_study_uid ON dictations (study_instance_uid) WHERE NOT match_pending AND content IS NOT NULL;
CREATE INDEX dictations_by_accession ON dictations (accession_number) WHERE NOT match_pending AND content IS NOT NULL;

-- Files found in directories. A file that holds neither an instance nor a dictation has its own status and reason.
CREATE TABLE input_files (
    resolved_path BLOB PRIMARY KEY,
    -- The path as the user gave it. NULL until the current batch run has found the file.
    input_path BLOB,
    stat_fingerprint TEXT,
    instance_id INTEGER REFERENCES instances,
    dictation_id INTEGER REFERENCES dictations,
    status TEXT CHECK (status IN ('skipped', 'failed')),
    reason TEXT
);
CREATE INDEX input_files_by_instance ON input_files (instance_id) WHERE input_path IS NOT NULL;
CREATE INDEX input_files_by_dictation ON input_files (dictation_id) WHERE input_path IS NOT NULL;

-- The lines of results.jsonl that the current batch run has produced.
CREATE TABLE batch_results (
    resolved_path BLOB PRIMARY KEY,
    json_line BLOB,
    status TEXT NOT NULL,
    is_positive INTEGER NOT NULL
);

CREATE TABLE reports (
    id INTEGER PRIMARY KEY,
    study_id INTEGER NOT NULL REFERENCES studies,
    revision INTEGER NOT NULL,
    kind TEXT NOT NULL,
    instance_id INTEGER NOT NULL REFERENCES instances,
    sop_class_uid TEXT NOT NULL,
    sop_instance_uid TEXT NOT NULL,
    -- NULL once the study is purged.
    data BLOB,
    is_withdrawal INTEGER NOT NULL DEFAULT 0,
    -- After the purge: the part of `data` that a withdrawal needs, which has no name and no result.
    tombstone BLOB,
    UNIQUE (study_id, revision, kind)
);

CREATE TABLE outbox (
    destination TEXT NOT NULL,
    report_id INTEGER NOT NULL REFERENCES reports,
    state TEXT NOT NULL DEFAULT 'pending'
        CHECK (state IN ('pending', 'delivered', 'dead_lettered', 'superseded', 'dismissed')),
    enqueued_at REAL NOT NULL,
    high_priority INTEGER NOT NULL,
    -- On the monotonic clock, so each start resets it.
    due_at REAL NOT NULL DEFAULT 0,
    attempt_count INTEGER NOT NULL DEFAULT 0,
    rejection_count INTEGER NOT NULL DEFAULT 0,
    -- The destination's latest response, and its time.
    detail TEXT,
    responded_at REAL,
    PRIMARY KEY (report_id, destination)
);
CREATE INDEX outbox_pending ON outbox (destination, high_priority, due_at, report_id) WHERE state = 'pending';
CREATE INDEX outbox_by_state ON outbox (state, destination, responded_at);
CREATE INDEX outbox_dead_lettered ON outbox (state, destination, detail) WHERE state = 'dead_lettered';

-- The audit trail. Rows are never updated or deleted.
CREATE TABLE audit_events (
    id INTEGER PRIMARY KEY,
    occurred_at REAL NOT NULL,
    event_type TEXT NOT NULL,
    study_id INTEGER REFERENCES studies,
    instance_id INTEGER REFERENCES instances,
    dictation_id INTEGER REFERENCES dictations,
    report_id INTEGER REFERENCES reports,
    actor TEXT,
    actor_address TEXT,
    bundle_id TEXT,
    detail TEXT
);
CREATE INDEX audit_events_by_study ON audit_events (study_id) WHERE study_id IS NOT NULL;
CREATE INDEX audit_events_by_dictation ON audit_events (dictation_id) WHERE dictation_id IS NOT NULL;
CREATE INDEX audit_events_starts ON audit_events (id) WHERE event_type IN ('started', 'started in shadow mode');

-- The latest label for each instance and finding, with the prediction that the reader saw. Retention keeps labels.
CREATE TABLE labels (
    instance_id INTEGER NOT NULL REFERENCES instances,
    finding TEXT NOT NULL,
    -- The instance's digest, which names its file in an export.
    digest TEXT NOT NULL,
    bundle_id TEXT NOT NULL,
    predicted_positive INTEGER NOT NULL,
    agrees INTEGER NOT NULL,
    reader TEXT NOT NULL,
    labelled_at REAL NOT NULL,
    is_exported INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (instance_id, finding)
);
CREATE INDEX labels_unexported ON labels (instance_id) WHERE NOT is_exported;

-- Recent HL7 orders whose priority is or was STAT, for images that arrive after them.
CREATE TABLE order_priorities (
    accession_number TEXT NOT NULL,
    patient_id TEXT NOT NULL,
    patient_issuers TEXT NOT NULL,
    is_stat INTEGER NOT NULL,
    received_at REAL NOT NULL,
    PRIMARY KEY (accession_number, patient_id, patient_issuers)
);

-- Rows of labels that another reader's label has replaced. The latest returns if that one is withdrawn.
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

-- For each study that has both a score and a final report: one row for each assessed finding. Retention deletes them.
CREATE TABLE report_comparisons (
    study_id INTEGER NOT NULL REFERENCES studies,
    finding TEXT NOT NULL,
    -- The Monday of the week in which the deciding film was received, in ISO 8601, and the name of its sender.
    week TEXT NOT NULL,
    sender TEXT NOT NULL,
    -- A ComparisonOutcome value.
    outcome TEXT NOT NULL,
    -- The report's sentence about the finding, or empty.
    evidence TEXT NOT NULL,
    is_verified INTEGER NOT NULL,
    PRIMARY KEY (study_id, finding)
) WITHOUT ROWID;
CREATE INDEX report_discrepancies ON report_comparisons (finding, outcome, week, study_id, sender)
    WHERE outcome IN ('report_only', 'model_only');

-- The number of comparisons with each outcome. It refers to no study, so retention keeps it.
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

-- Spool files of purged work that have not been deleted yet.
CREATE TABLE pending_deletions (digest TEXT PRIMARY KEY);

-- The current error of each component of the running daemon.
CREATE TABLE component_errors (
    component TEXT PRIMARY KEY,
    message TEXT NOT NULL,
    started_at REAL NOT NULL
);
