-- Every table here follows from those of format 1 and from the kernels. autotune/store/derived.py fills them.

CREATE TABLE _algorithm (
    algorithm TEXT PRIMARY KEY,
    generator INTEGER NOT NULL,
    release TEXT NOT NULL -- whose rules gave the refusals
) WITHOUT ROWID;

CREATE TABLE _refusal (
    problem_id INTEGER NOT NULL REFERENCES _problem,
    algorithm TEXT NOT NULL,
    refusal TEXT, -- NULL if the algorithm applies
    PRIMARY KEY (problem_id, algorithm)
) WITHOUT ROWID;

-- A row for every algorithm, at each thread count where a problem has any trial on a machine.
CREATE TABLE _standing (
    problem_id INTEGER NOT NULL REFERENCES _problem,
    machine_id INTEGER NOT NULL REFERENCES _machine,
    algorithm TEXT NOT NULL,
    threads INTEGER NOT NULL,
    trials INTEGER NOT NULL,
    failures INTEGER NOT NULL,
    outdated INTEGER NOT NULL,
    -- The rest is NULL unless the algorithm has a time.
    outcome TEXT,
    rival TEXT,
    margin REAL,
    speedup_over_direct REAL,
    params TEXT,
    steady_time_ms REAL,
    energy_mj REAL,
    energy_source TEXT,
    PRIMARY KEY (problem_id, machine_id, algorithm, threads)
) WITHOUT ROWID;

-- Whose standings must be worked out again. Triggers also catch a tuner of format 1 that still has the file open.
CREATE TABLE _stale (
    problem_id INTEGER NOT NULL,
    machine_id INTEGER NOT NULL,
    PRIMARY KEY (problem_id, machine_id)
) WITHOUT ROWID;

-- Most trials are slower than their algorithm's best, and change only a count.
CREATE TRIGGER _trial_added AFTER INSERT ON _trial BEGIN
    UPDATE _standing SET trials = trials + 1
    WHERE (problem_id, machine_id, algorithm, threads) = (new.problem_id, new.machine_id, new.algorithm, new.threads)
        AND new.status = 'ok' AND new.generator = (SELECT generator FROM _algorithm WHERE algorithm = new.algorithm)
        AND steady_time_ms < new.time_ms / coalesce(nullif(new.reference_ms, 0) / nullif(new.reference_usual_ms, 0), 1);
    INSERT OR IGNORE INTO _stale SELECT new.problem_id, new.machine_id WHERE changes() = 0;
END;

CREATE TRIGGER _trial_changed AFTER UPDATE ON _trial BEGIN
    INSERT OR IGNORE INTO _stale VALUES (old.problem_id, old.machine_id), (new.problem_id, new.machine_id);
END;

CREATE TRIGGER _trial_removed AFTER DELETE ON _trial BEGIN
    INSERT OR IGNORE INTO _stale VALUES (old.problem_id, old.machine_id);
END;

CREATE TRIGGER _problem_removed AFTER DELETE ON _problem BEGIN
    DELETE FROM _refusal WHERE problem_id = old.id;
END;

CREATE INDEX _layer_by_problem ON _layer (problem_id);

DROP VIEW layers;

CREATE VIEW layers AS
SELECT
    network, position, name AS layer, shape, residual, activation, flops,
    batch, in_channels, in_height, in_width, out_channels, kernel_height, kernel_width,
    stride_height, stride_width, dilation_height, dilation_width, pad_top, pad_left, pad_bottom, pad_right, "groups",
    out_height, out_width, chain_length
FROM _layer
JOIN _problem ON _problem.id = problem_id;

DROP VIEW measurements;

CREATE VIEW measurements AS
SELECT
    fingerprint AS machine, cpu, shape,
    batch, in_channels, in_height, in_width, out_channels, kernel_height, kernel_width,
    stride_height, stride_width, dilation_height, dilation_width, pad_top, pad_left, pad_bottom, pad_right, "groups",
    out_height, out_width, chain_length, residual, activation, flops,
    algorithm, params, threads, generator, status, detail, time_ms,
    time_ms / coalesce(nullif(reference_ms, 0) / nullif(reference_usual_ms, 0), 1) AS steady_time_ms,
    flops / time_ms / 1e6 AS gflops,
    spread, samples, reference_ms, energy_mj, energy_source, rails, idle_watts, window_s, measured_at,
    generator IS (SELECT generator FROM _algorithm WHERE _algorithm.algorithm = _trial.algorithm) AS is_current
FROM _trial
JOIN _machine ON _machine.id = machine_id
JOIN _problem ON _problem.id = problem_id;

CREATE VIEW networks AS
SELECT
    network,
    (SELECT count(DISTINCT position) FROM _layer WHERE _layer.network = used.network) AS layers,
    count(DISTINCT used.problem_id) AS problems,
    count(DISTINCT _standing.problem_id) AS measured_problems,
    count(DISTINCT machine_id) AS machines,
    coalesce(sum(trials), 0) AS trials
FROM (SELECT DISTINCT network, problem_id FROM _layer) AS used
LEFT JOIN _standing ON _standing.problem_id = used.problem_id AND trials > 0
GROUP BY network;

CREATE VIEW winners AS
SELECT
    fingerprint AS machine, cpu, shape,
    batch, in_channels, in_height, in_width, out_channels, kernel_height, kernel_width,
    stride_height, stride_width, dilation_height, dilation_width, pad_top, pad_left, pad_bottom, pad_right, "groups",
    out_height, out_width, chain_length, residual, activation, flops,
    threads, _refusal.algorithm AS algorithm,
    CASE WHEN refusal IS NOT NULL THEN 'not applicable' ELSE coalesce(outcome, 'not measured') END AS outcome,
    CASE
        WHEN refusal IS NOT NULL OR outcome IS NOT NULL THEN refusal
        WHEN trials > 0 THEN 'every candidate failed'
        WHEN outdated > 0 THEN 'its trials are of another version of its generator'
        ELSE 'it was never tried'
    END AS reason,
    rival, margin, speedup_over_direct,
    coalesce(trials, 0) AS trials, coalesce(failures, 0) AS failures, coalesce(outdated, 0) AS outdated,
    params, steady_time_ms, energy_mj, energy_source
FROM _problem
JOIN _machine
JOIN _refusal ON _refusal.problem_id = _problem.id
LEFT JOIN _standing
    ON _standing.problem_id = _problem.id AND machine_id = _machine.id AND _standing.algorithm = _refusal.algorithm;
