-- A released migration never changes: a new schema is a new file. Tables are private, and views are public.

CREATE TABLE _machine (
    id INTEGER PRIMARY KEY,
    fingerprint TEXT NOT NULL UNIQUE,
    cpu TEXT NOT NULL,
    microarchitecture TEXT NOT NULL,
    isa TEXT NOT NULL,
    features TEXT NOT NULL, -- a JSON list
    l1_kb INTEGER NOT NULL,
    l2_kb INTEGER NOT NULL,
    l3_kb INTEGER NOT NULL,
    cores INTEGER NOT NULL,
    core_type TEXT NOT NULL,
    frequency_mhz INTEGER NOT NULL, -- 0 unless it is held
    power_mode TEXT NOT NULL,
    -- The best that each has been measured at, if ever.
    peak_gflops REAL,
    cache_gb_per_s REAL,
    memory_gb_per_s REAL,
    all_memory_gb_per_s REAL
);

CREATE TABLE _problem (
    id INTEGER PRIMARY KEY,
    shape TEXT NOT NULL,
    residual INTEGER NOT NULL,
    activation TEXT NOT NULL,
    -- The rest follows from `shape`, and is here for queries. After `flops` it describes the first convolution.
    chain_length INTEGER NOT NULL,
    flops INTEGER NOT NULL,
    batch INTEGER NOT NULL,
    in_channels INTEGER NOT NULL,
    in_height INTEGER NOT NULL,
    in_width INTEGER NOT NULL,
    out_channels INTEGER NOT NULL,
    kernel_height INTEGER NOT NULL,
    kernel_width INTEGER NOT NULL,
    stride_height INTEGER NOT NULL,
    stride_width INTEGER NOT NULL,
    dilation_height INTEGER NOT NULL,
    dilation_width INTEGER NOT NULL,
    pad_top INTEGER NOT NULL,
    pad_left INTEGER NOT NULL,
    pad_bottom INTEGER NOT NULL,
    pad_right INTEGER NOT NULL,
    "groups" INTEGER NOT NULL,
    out_height INTEGER NOT NULL,
    out_width INTEGER NOT NULL,
    UNIQUE (shape, residual, activation)
);

CREATE TABLE _trial (
    id INTEGER PRIMARY KEY,
    -- Random, so that a trial is known again in a copy of the database.
    uid TEXT NOT NULL UNIQUE,
    measured_at TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%fZ', 'now')),
    machine_id INTEGER NOT NULL REFERENCES _machine,
    problem_id INTEGER NOT NULL REFERENCES _problem,
    algorithm TEXT NOT NULL,
    params TEXT NOT NULL, -- a JSON object with sorted keys
    threads INTEGER NOT NULL,
    generator INTEGER NOT NULL,
    status TEXT NOT NULL,
    detail TEXT NOT NULL,
    time_ms REAL,
    spread REAL,
    samples INTEGER NOT NULL,
    reference_ms REAL,
    reference_usual_ms REAL,
    energy_mj REAL,
    energy_source TEXT,
    rails TEXT,
    idle_watts REAL,
    window_s REAL
);

CREATE INDEX _trial_by_problem ON _trial (problem_id, machine_id);

CREATE INDEX _trial_metered ON _trial (machine_id) WHERE window_s IS NOT NULL;

CREATE TABLE _layer (
    network TEXT NOT NULL,
    position INTEGER NOT NULL,
    name TEXT NOT NULL,
    problem_id INTEGER NOT NULL REFERENCES _problem,
    UNIQUE (network, position, name, problem_id)
);

CREATE TABLE _sweep (
    id INTEGER PRIMARY KEY AUTOINCREMENT, -- users know a row by it, so it is never given out twice
    uid TEXT NOT NULL UNIQUE,
    measured_at TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%fZ', 'now')),
    machine_id INTEGER NOT NULL REFERENCES _machine,
    network TEXT NOT NULL,
    digest TEXT NOT NULL,
    inputs TEXT NOT NULL, -- a JSON object of shapes
    batch INTEGER NOT NULL,
    threads INTEGER NOT NULL,
    algorithm TEXT NOT NULL,
    gemm_layers INTEGER NOT NULL,
    flops INTEGER NOT NULL,
    time_ms REAL NOT NULL CHECK (time_ms > 0),
    busy_cores REAL NOT NULL,
    watts REAL NOT NULL CHECK (watts > 0),
    energy_source TEXT NOT NULL,
    rails TEXT NOT NULL,
    idle_watts REAL,
    window_s REAL,
    plan TEXT NOT NULL -- as a plan's file has it
);

CREATE VIEW sweeps AS
SELECT
    _sweep.id AS "row", fingerprint AS machine, cpu, core_type, nullif(frequency_mhz, 0) AS frequency_mhz,
    network, inputs, batch, threads, algorithm, gemm_layers, time_ms,
    1e3 * batch / time_ms AS samples_per_s,
    watts,
    watts * time_ms / 1e3 / batch AS joules_per_sample,
    flops / time_ms / 1e6 / watts AS gflops_per_watt,
    energy_source, nullif(rails, '') AS rails, idle_watts, window_s, measured_at
FROM _sweep
JOIN _machine ON _machine.id = machine_id;

CREATE VIEW machines AS
SELECT
    fingerprint AS machine, cpu, microarchitecture, isa, features, l1_kb, l2_kb, l3_kb, cores,
    core_type, nullif(frequency_mhz, 0) AS frequency_mhz, power_mode,
    peak_gflops, cache_gb_per_s, memory_gb_per_s, all_memory_gb_per_s
FROM _machine;

CREATE VIEW layers AS
SELECT network, position, name AS layer, shape, residual, activation, flops
FROM _layer
JOIN _problem ON _problem.id = problem_id;

CREATE VIEW measurements AS
SELECT
    fingerprint AS machine, cpu, shape,
    batch, in_channels, in_height, in_width, out_channels, kernel_height, kernel_width,
    stride_height, stride_width, dilation_height, dilation_width, pad_top, pad_left, pad_bottom, pad_right, "groups",
    out_height, out_width, chain_length, residual, activation, flops,
    algorithm, params, threads, generator, status, detail, time_ms,
    time_ms / coalesce(nullif(reference_ms, 0) / nullif(reference_usual_ms, 0), 1) AS steady_time_ms,
    flops / time_ms / 1e6 AS gflops,
    spread, samples, reference_ms, energy_mj, energy_source, rails, idle_watts, window_s, measured_at
FROM _trial
JOIN _machine ON _machine.id = machine_id
JOIN _problem ON _problem.id = problem_id;
