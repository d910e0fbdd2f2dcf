"""The one rule by which a raw value becomes a model's input, in training, CPE and serving."""

MISSING_WORDS = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT", "NULL", "null", "\\N")
"""What marks a missing category in CSV, unless `logs.missing` says otherwise."""
MISSING_NUMBER_WORDS = ("", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "\\n")
"""What marks a missing number, in lower case. Some of these could well be a category's name."""
BOOLEAN_WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
"""The words, in lower case, that a feature may hold in place of 1 and 0."""
