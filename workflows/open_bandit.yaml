# The Open Bandit Dataset (Saito, Aihara, Matsutani and Narita): which item to show.
#   reagent-lite train --offline men_bts.csv.gz --config workflows/open_bandit.yaml --output runs/open-bandit
one_step: true
columns:
  action: item_id
  reward: click
  action_probability: propensity_score
  state_features: [position, "user_feature_*", "user-item_affinity_*"]
