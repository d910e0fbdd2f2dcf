"""From a service's log to a verdict on the candidate, and to drift. The steps, in order:

reading      the log folder becomes `Traffic`, the decisions of the current test as arrays
maturity     which decisions are old enough to be counted
trials       which comparisons were randomized, also where a ramp moved units between arms
adjustment   variance reduction, from what was known before each assignment
lift         the difference between the arms; `sequences` says how wide its interval is
verdict      the checks, and `ship`, `hold` or `reject`
drift        the latest requests against the training logs
ramp         `--apply`: the change of the share, and its record
"""
