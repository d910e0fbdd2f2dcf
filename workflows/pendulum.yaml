# Horizon's Pendulum logs: every episode is a time-out, and the torque (feature "3") is in [-2, 2].
#   reagent-lite train --offline pendulum.json.gz --config workflows/pendulum.yaml --output runs/pendulum
episodes:
  end: truncated
training:
  action_ranges:
    "3": [-2, 2]
