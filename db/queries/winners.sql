SELECT
    machine, position, layer, shape, residual, activation, threads, algorithm, outcome, steady_time_ms,
    margin, rival, speedup_over_direct, trials, failures, energy_mj, energy_source, reason, params
FROM layers
JOIN winners USING (shape, residual, activation)
WHERE network = :network
    AND (:machines IS NULL OR machine IN (SELECT value FROM json_each(:machines)))
    AND (:layer IS NULL OR layer = :layer)
    AND (:threads IS NULL OR threads = :threads)
    AND (:algorithm IS NULL OR algorithm = :algorithm)
    AND (:outcomes IS NULL OR outcome IN (SELECT value FROM json_each(:outcomes)))
ORDER BY
    machine, position, layer, shape, residual, activation, threads, steady_time_ms IS NULL, steady_time_ms, algorithm
