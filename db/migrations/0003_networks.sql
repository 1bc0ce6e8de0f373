-- A problem has a kind and an element type, and the columns of a 2-D convolution are optional.
-- SQLite cannot drop a constraint, so the table is made again, with the same ids.
CREATE TABLE _earlier_problem AS SELECT * FROM _problem;

DROP TABLE _problem;

CREATE TABLE _problem (
    id INTEGER PRIMARY KEY,
    shape TEXT NOT NULL, -- it ends with the element type, unless that is float32
    residual INTEGER NOT NULL,
    activation TEXT NOT NULL,
    -- The rest follows from `shape`, and is here for queries.
    chain_length INTEGER NOT NULL,
    flops INTEGER NOT NULL,
    -- These describe the chain's first layer, and are NULL where its kind has no such number.
    batch INTEGER,
    in_channels INTEGER,
    in_height INTEGER,
    in_width INTEGER,
    out_channels INTEGER,
    kernel_height INTEGER,
    kernel_width INTEGER,
    stride_height INTEGER,
    stride_width INTEGER,
    dilation_height INTEGER,
    dilation_width INTEGER,
    pad_top INTEGER,
    pad_left INTEGER,
    pad_bottom INTEGER,
    pad_right INTEGER,
    "groups" INTEGER,
    out_height INTEGER,
    out_width INTEGER,
    -- The defaults serve a tuner of an earlier format that still has the file open.
    kind TEXT NOT NULL DEFAULT 'conv2d',
    dtype TEXT NOT NULL DEFAULT 'float32',
    UNIQUE (shape, residual, activation)
);

INSERT INTO _problem
SELECT
    id, shape, residual, activation, chain_length, flops,
    batch, in_channels, in_height, in_width, out_channels, kernel_height, kernel_width,
    stride_height, stride_width, dilation_height, dilation_width, pad_top, pad_left, pad_bottom, pad_right, "groups",
    out_height, out_width, 'conv2d', 'float32'
FROM _earlier_problem;

DROP TABLE _earlier_problem;

CREATE TRIGGER _problem_removed AFTER DELETE ON _problem BEGIN
    DELETE FROM _refusal WHERE problem_id = old.id;
END;

DROP VIEW layers;

CREATE VIEW layers AS
SELECT
    network, position, name AS layer, shape, residual, activation, flops,
    batch, in_channels, in_height, in_width, out_channels, kernel_height, kernel_width,
    stride_height, stride_width, dilation_height, dilation_width, pad_top, pad_left, pad_bottom, pad_right, "groups",
    out_height, out_width, chain_length, kind, dtype
FROM _layer
JOIN _problem ON _problem.id = problem_id;

-- Two models may have one file name. Each is a network of its own, under a name that `_layer` and `_sweep` use.
-- A network that an earlier format stored has no row here until its model is tuned again.
CREATE TABLE _network (
    name TEXT NOT NULL PRIMARY KEY,
    model TEXT NOT NULL, -- the file's name, or the built-in's
    digest TEXT, -- of the model's structure, if it is known
    UNIQUE (model, digest)
) WITHOUT ROWID;

DROP VIEW networks;

CREATE VIEW networks AS
SELECT
    network,
    (SELECT count(DISTINCT position) FROM _layer WHERE _layer.network = used.network) AS layers,
    count(DISTINCT used.problem_id) AS problems,
    count(DISTINCT _standing.problem_id) AS measured_problems,
    count(DISTINCT machine_id) AS machines,
    coalesce(sum(trials), 0) AS trials,
    (SELECT digest FROM _network WHERE name = used.network) AS digest
FROM (SELECT DISTINCT network, problem_id FROM _layer) AS used
LEFT JOIN _standing ON _standing.problem_id = used.problem_id AND trials > 0
GROUP BY network;

-- 0 for a trial that an earlier format stored, until autotune/store/hindsight.py has judged whether it was disturbed.
ALTER TABLE _trial ADD COLUMN is_judged INTEGER NOT NULL DEFAULT 0;

CREATE INDEX _trial_unjudged ON _trial (machine_id) WHERE NOT is_judged;

-- The trials that do not count, by the rule in autotune/core/trial.py. It is filled together with `_standing`.
CREATE TABLE _discounted (
    problem_id INTEGER NOT NULL,
    machine_id INTEGER NOT NULL,
    trial_id INTEGER NOT NULL,
    PRIMARY KEY (problem_id, machine_id, trial_id)
) WITHOUT ROWID;

ALTER TABLE _standing ADD COLUMN disturbed INTEGER NOT NULL DEFAULT 0;

DROP TRIGGER _trial_added;

CREATE TRIGGER _trial_added AFTER INSERT ON _trial BEGIN
    INSERT OR IGNORE INTO _stale VALUES (new.problem_id, new.machine_id);
END;

INSERT OR IGNORE INTO _stale SELECT DISTINCT problem_id, machine_id FROM _trial;

DROP VIEW measurements;

CREATE VIEW measurements AS
SELECT
    fingerprint AS machine, cpu, shape,
    batch, in_channels, in_height, in_width, out_channels, kernel_height, kernel_width,
    stride_height, stride_width, dilation_height, dilation_width, pad_top, pad_left, pad_bottom, pad_right, "groups",
    out_height, out_width, chain_length, residual, activation, flops,
    algorithm, params, threads, generator, status, detail, time_ms,
    CASE status WHEN 'ok' THEN
        time_ms / coalesce(min(nullif(reference_ms, 0) / nullif(reference_usual_ms, 0), 2.0), 1)
    END AS steady_time_ms,
    CASE status WHEN 'ok' THEN flops / time_ms / 1e6 END AS gflops,
    spread, samples, reference_ms, energy_mj, energy_source, rails, idle_watts, window_s, measured_at,
    generator IS (SELECT generator FROM _algorithm WHERE _algorithm.algorithm = _trial.algorithm) AS is_current,
    NOT EXISTS (
        SELECT * FROM _discounted
        WHERE (_discounted.problem_id, _discounted.machine_id, trial_id) = (_problem.id, _machine.id, _trial.id)
    ) AS counts,
    kind, dtype
FROM _trial
JOIN _machine ON _machine.id = machine_id
JOIN _problem ON _problem.id = problem_id;

DROP VIEW winners;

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
        WHEN disturbed > 0 THEN 'its trials were disturbed by other work'
        WHEN trials > 0 THEN 'every candidate failed'
        WHEN outdated > 0 THEN 'its trials are of another version of its generator'
        ELSE 'it was never tried'
    END AS reason,
    rival, margin, speedup_over_direct,
    coalesce(trials, 0) AS trials, coalesce(failures, 0) AS failures, coalesce(outdated, 0) AS outdated,
    params, steady_time_ms, energy_mj, energy_source, coalesce(disturbed, 0) AS disturbed, kind, dtype
FROM _problem
JOIN _machine
JOIN _refusal ON _refusal.problem_id = _problem.id
LEFT JOIN _standing
    ON _standing.problem_id = _problem.id AND machine_id = _machine.id AND _standing.algorithm = _refusal.algorithm;

-- Both are NULL in a row that an earlier format stored.
ALTER TABLE _sweep ADD COLUMN untuned_shapes INTEGER;

ALTER TABLE _sweep ADD COLUMN is_disturbed INTEGER;

DROP VIEW sweeps;

CREATE VIEW sweeps AS
SELECT
    _sweep.id AS "row", fingerprint AS machine, cpu, core_type, nullif(frequency_mhz, 0) AS frequency_mhz,
    network, inputs, batch, threads, algorithm, gemm_layers, time_ms,
    1e3 * batch / time_ms AS samples_per_s,
    watts,
    watts * time_ms / 1e3 / batch AS joules_per_sample,
    flops / time_ms / 1e6 / watts AS gflops_per_watt,
    energy_source, nullif(rails, '') AS rails, idle_watts, window_s, measured_at,
    untuned_shapes, is_disturbed
FROM _sweep
JOIN _machine ON _machine.id = machine_id;

CREATE TABLE _tuning (
    id INTEGER PRIMARY KEY,
    uid TEXT NOT NULL UNIQUE,
    measured_at TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%fZ', 'now')),
    machine_id INTEGER NOT NULL REFERENCES _machine,
    network TEXT NOT NULL,
    "release" TEXT NOT NULL,
    objective TEXT NOT NULL,
    threads INTEGER NOT NULL,
    max_error REAL,
    budget_s REAL,
    seconds REAL NOT NULL,
    load REAL,
    measured INTEGER NOT NULL,
    failed INTEGER NOT NULL,
    reused INTEGER NOT NULL,
    time_ms REAL,
    default_time_ms REAL
);

CREATE VIEW tunings AS
SELECT
    measured_at AS ended_at, network, fingerprint AS machine, cpu, "release", objective, threads, max_error,
    budget_s, seconds, load, measured, failed, reused, time_ms, default_time_ms
FROM _tuning
JOIN _machine ON _machine.id = machine_id;
