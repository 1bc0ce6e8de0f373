SELECT
    fingerprint AS machine, cpu, microarchitecture, isa, cores, l1_kb, l2_kb, l3_kb,
    core_type, nullif(frequency_mhz, 0) AS frequency_mhz, power_mode, peak_gflops, memory_gb_per_s,
    coalesce(problems, 0) AS measured_problems,
    coalesce(trials, 0) AS trials, coalesce(failures, 0) AS failures, coalesce(outdated, 0) AS outdated
FROM _machine
LEFT JOIN (
    SELECT
        machine_id, count(DISTINCT problem_id) FILTER (WHERE trials > 0) AS problems,
        sum(trials) AS trials, sum(failures) AS failures, sum(outdated) AS outdated
    FROM _standing
    GROUP BY machine_id
) ON machine_id = _machine.id
WHERE :machines IS NULL OR fingerprint IN (SELECT value FROM json_each(:machines))
ORDER BY cpu, machine
