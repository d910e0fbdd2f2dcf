# Horizon's CartPole logs, which stop at 200 steps without saying so.
#   reagent-lite train --offline cartpole_discrete.json.gz --config workflows/cartpole.yaml --output runs/cartpole
episodes:
  max_steps: 200
