-- A reading compares only with those of the same meter and rails, and an estimate only with estimates. So each
-- machine, problem and thread count is ranked by one source: the one that covers the most algorithms, a meter first.
-- Each stored estimate has the watts of its own run, so a layer's estimates are first brought to their mean watts.
WITH spent AS (
    SELECT
        machine, shape, residual, activation, threads, algorithm, params, steady_time_ms, energy_source,
        coalesce(rails, '') AS rails,
        steady_time_ms * CASE energy_source
            WHEN 'estimated' THEN avg(energy_mj / time_ms) OVER alike ELSE energy_mj / time_ms
        END AS energy_mj
    FROM measurements
    WHERE counts AND is_current AND status = 'ok' AND energy_mj > 0
        AND shape IN (SELECT shape FROM layers WHERE network = :network)
    WINDOW alike AS (PARTITION BY machine, shape, residual, activation, threads, energy_source)
),
leaders AS (
    SELECT
        machine, shape, residual, activation, threads, algorithm, energy_source, rails,
        min(energy_mj) AS energy_mj, params, steady_time_ms, count(*) AS trials
    FROM spent
    GROUP BY machine, shape, residual, activation, threads, algorithm, energy_source, rails
),
sources AS (
    SELECT
        machine, shape, residual, activation, threads, energy_source, rails,
        row_number() OVER (
            PARTITION BY machine, shape, residual, activation, threads
            ORDER BY count(*) DESC, energy_source = 'estimated', energy_source, rails
        ) AS preference
    FROM leaders
    GROUP BY machine, shape, residual, activation, threads, energy_source, rails
),
ranked AS (
    SELECT
        leaders.*,
        CASE row_number() OVER rivals
            WHEN 1 THEN nth_value(energy_mj, 2) OVER rivals ELSE first_value(energy_mj) OVER rivals
        END AS rival_mj,
        CASE row_number() OVER rivals
            WHEN 1 THEN nth_value(algorithm, 2) OVER rivals ELSE first_value(algorithm) OVER rivals
        END AS rival
    FROM leaders
    JOIN sources USING (machine, shape, residual, activation, threads, energy_source, rails)
    WHERE preference = 1
    WINDOW rivals AS (
        PARTITION BY machine, shape, residual, activation, threads ORDER BY energy_mj, algorithm
        ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING
    )
),
judged AS (
    SELECT
        machine, position, layer, shape, residual, activation, threads, algorithm,
        CASE
            WHEN winners.outcome = 'not applicable' THEN winners.outcome
            WHEN ranked.energy_mj IS NULL THEN 'not measured'
            WHEN rival_mj IS NULL OR rival_mj > (1 + :tie) * ranked.energy_mj THEN 'won'
            WHEN ranked.energy_mj > (1 + :tie) * rival_mj THEN 'lost'
            ELSE 'tied'
        END AS outcome,
        ranked.energy_mj, ranked.energy_source, rival_mj / ranked.energy_mj - 1 AS margin, ranked.rival,
        ranked.steady_time_ms, coalesce(ranked.trials, 0) AS trials,
        CASE WHEN ranked.energy_mj IS NULL THEN
            coalesce(reason, 'its energy is from another source than its rivals''')
        END AS reason,
        ranked.params
    FROM layers
    JOIN winners USING (shape, residual, activation)
    LEFT JOIN ranked USING (machine, shape, residual, activation, threads, algorithm)
    WHERE network = :network
)
SELECT * FROM judged
WHERE (:machines IS NULL OR machine IN (SELECT value FROM json_each(:machines)))
    AND (:layer IS NULL OR layer = :layer)
    AND (:threads IS NULL OR threads = :threads)
    AND (:algorithm IS NULL OR algorithm = :algorithm)
    AND (:outcomes IS NULL OR outcome IN (SELECT value FROM json_each(:outcomes)))
ORDER BY machine, position, layer, shape, residual, activation, threads, energy_mj IS NULL, energy_mj, algorithm
