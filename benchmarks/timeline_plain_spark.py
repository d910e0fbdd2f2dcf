"""The yardstick for the timeline: `lead` over a window, maps in and out, and no checks."""

import sys

from pyspark.sql import SparkSession

QUERY = """
SELECT *,
       row_number() OVER episode AS sequence_number_ordinal,
       lead(state_features) OVER episode AS next_state_features,
       lead(action) OVER episode AS next_action,
       (lead(sequence_number) OVER episode) - sequence_number AS time_diff,
       lead(sequence_number) OVER episode IS NULL AS terminal
FROM logs
WINDOW episode AS (PARTITION BY mdp_id ORDER BY sequence_number)
"""

if __name__ == "__main__":
    logs, output = sys.argv[1:]
    spark = SparkSession.builder.config("spark.log.level", "WARN").getOrCreate()
    spark.read.parquet(logs).createTempView("logs")
    spark.sql(QUERY).write.parquet(output)
    spark.stop()
