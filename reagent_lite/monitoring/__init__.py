"""From a service's log to a verdict on the candidate, and to drift. The steps, in order:

experiment, reading   the deployment and its log become `Traffic`: the current test, as arrays
maturity              which decisions are old enough to be counted
trials                which comparisons were randomized, also where a ramp moved units
adjustment            variance reduction, from what was known before each assignment
lift, sequences       the difference between the arms, and how wide its interval is
incomplete            whether a verdict can stand without the rewards that are still missing
analysis, verdict     those steps together, and then `ship`, `hold` or `reject`
drift, prediction     the live traffic against the training logs, and against CPE
summary, report       `report.json`; with plots
ramp                  `--apply`: the change of the share, and its record
"""
