# Send or drop a notification, with a limit on how far clicks may fall.
#   reagent-lite collect --env reagent_lite/Notification-v0 --steps 100000 --output runs/notification.parquet
#   reagent-lite train --offline runs/notification.parquet --config workflows/notification.yaml --output runs/notification
gamma: 0.99
policy:
  epsilon: 0.05
gate:
  guardrails:
    clicks: 0.1
