# Which pair of tables to join next. A plan's cost is the plain sum of its steps' costs.
#   reagent-lite collect --env reagent_lite/JoinOrder-v0 --steps 30000 --output runs/joins.parquet
#   reagent-lite train --offline runs/joins.parquet --config workflows/join_order.yaml --output runs/joins
algorithm: parametric_dqn
gamma: 1.0
