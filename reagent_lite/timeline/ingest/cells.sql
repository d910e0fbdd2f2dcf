-- How one cell is read. `t` is its text. Whatever cannot be read gives NULL.
-- `is_missing` and `boolean_word` come from the words in data/values.py.

CREATE MACRO unpadded(t) AS
    CASE WHEN starts_with(t, ' ') OR ends_with(t, ' ') THEN trim(t) ELSE t END;

CREATE MACRO without_point_zero(t) AS
    CASE WHEN t LIKE '%.%0' THEN regexp_replace(t, '^(-?\d+)\.0+$', '\1') ELSE t END;

CREATE MACRO to_boolean(t) AS
    CASE WHEN lower(t) IN ('t', 'y', '1', '1.0', '1,0') THEN true
         WHEN lower(t) IN ('f', 'n', '0', '0.0', '0,0') THEN false
         ELSE boolean_word(t) END;


-- Numbers. Thousands may be set apart by the other mark, a space or an apostrophe.

-- DuckDB would read the code 2024_01 as 202401.
CREATE MACRO plain_number(t) AS
    CASE WHEN NOT contains(t, '_') THEN nullif(try_cast(t AS DOUBLE), 'NaN'::DOUBLE) END;

CREATE MACRO fits_point(t) AS regexp_full_match(t,
    '[-+\x{2212}]?(\d+|[1-9]\d{0,2}([, ''\xA0\x{202F}]\d{3})+)(\.\d+)?([eE][-+]?\d+)?');
CREATE MACRO fits_comma(t) AS regexp_full_match(t,
    '[-+\x{2212}]?(\d+|[1-9]\d{0,2}([. ''\xA0\x{202F}]\d{3})+)(,\d+)?([eE][-+]?\d+)?');

CREATE MACRO ungrouped(t, separator) AS
    try_cast(translate(replace(t, separator, ''), ',−'' ' || chr(160) || chr(8239), '.-') AS DOUBLE);

CREATE MACRO to_number(t, mark) AS coalesce(
    CASE WHEN mark IN ('point', 'plain') OR NOT contains(t, '.') THEN plain_number(t)
         WHEN mark = 'unclear' AND NOT fits_comma(t) THEN plain_number(t) END,
    CASE WHEN mark = 'comma' THEN CASE WHEN fits_comma(t) THEN ungrouped(t, '.') END
         WHEN mark <> 'point' AND fits_comma(t) AND regexp_matches(t, '[.,]') THEN NULL
         WHEN fits_point(t) THEN ungrouped(t, ',') END,
    boolean_word(t)::DOUBLE);

-- From the text where it is all digits, since a double is exact only up to 2^53.
CREATE MACRO whole_number(t, n) AS
    CASE WHEN abs(n) < 9e15 THEN n::BIGINT
         ELSE coalesce(try_cast(t AS BIGINT), try_cast(n AS BIGINT)) END;


-- Times, as microseconds since 1970, in UTC unless there is an offset.

-- The size of a number tells seconds, milliseconds, microseconds and nanoseconds apart.
CREATE MACRO epoch_micros(n) AS try_cast(round(n *
    CASE WHEN abs(n) < 1e11 THEN 1e6 WHEN abs(n) < 1e14 THEN 1e3 WHEN abs(n) < 1e17 THEN 1e0
         WHEN abs(n) < 1e19 THEN 1e-3 END) AS BIGINT);

-- Spreadsheets count days from 1899-12-30.
CREATE MACRO spreadsheet_micros(n) AS
    try_cast(round((n - 25569) * 86400000) * 1000 AS BIGINT);

CREATE MACRO is_iso(t) AS regexp_full_match(t,
    '\d{4}-\d\d-\d\d([T ]([01]\d|2[0-3]):\d\d:\d\d(\.\d{1,9})?(Z|[-+]\d\d:\d\d)?)?');
CREATE MACRO is_compact(t) AS
    regexp_full_match(t, '(19|20)\d\d[01]\d[0-3]\d(T?\d{6}Z?)?');

-- "Fri, 2 Feb 2024 9:30 PM +01:00" in its parts, without the weekday.
CREATE MACRO date_parts(t) AS regexp_extract(upper(t),
    '^(?:(?:MON|TUE|WED|THU|FRI|SAT|SUN)[A-Z]*,? )?'
    || '((?:\d+|[A-Z]{3,9})[-/. ]+(?:\d+|[A-Z]{3,9})[-/., ]+\d+)'
    || '(?:(?:T|,? +)(\d\d?:\d\d)(?::(\d\d)(?:[.,](\d{1,6})\d{0,3})?)? *([AP]M)?'
    || ' *(?:Z|UTC|GMT)?([-+]\d\d(?::?\d\d)?)?)?$',
    ['day', 'minutes', 'seconds', 'fraction', 'half', 'zone']);

-- The year first, or else last. Dates with dots are day first.
CREATE MACRO to_day(t, date_order) AS CASE
    WHEN regexp_matches(t, '[A-Z]') THEN try_strptime(
        regexp_replace(regexp_replace(t, '([A-Z]{3})[A-Z]*', '\1'), '\W+', ' ', 'g'),
        ['%d %b %y', '%d %b %Y', '%b %d %y', '%b %d %Y'])
    WHEN regexp_matches(t, '^\d{4}') THEN try_strptime(translate(t, '/.', '--'), '%Y-%m-%d')
    WHEN NOT regexp_matches(t, '\D(\d\d){1,2}$') THEN NULL
    WHEN date_order = 'day_first' OR contains(t, '.') THEN
        try_strptime(translate(t, '/.', '--'), ['%d-%m-%y', '%d-%m-%Y'])
    ELSE try_strptime(replace(t, '/', '-'), ['%m-%d-%y', '%m-%d-%Y']) END;

CREATE MACRO parts_micros(p, date_order) AS epoch_us(try_strptime(
    strftime(to_day(p.day, date_order), '%Y-%m-%d ') || coalesce(nullif(p.minutes, ''), '0:00')
    || ':' || lpad(p.seconds, 2, '0') || '.' || rpad(p.fraction, 6, '0') || p.half
    || coalesce(nullif(p.zone, ''), '+00'),
    ['%Y-%m-%d %H:%M:%S.%f%z', '%Y-%m-%d %I:%M:%S.%f%p%z']));

-- A cast to plain TIMESTAMP would drop the offset. The list of one item is SQL's way to name a
-- value, so that the parts are found once.
CREATE MACRO date_micros(t, date_order) AS CASE
    WHEN is_iso(t) THEN epoch_us(try_cast(t AS TIMESTAMPTZ))
    WHEN is_compact(t) THEN
        epoch_us(try_strptime(rpad(translate(t, 'TZ', ''), 14, '0'), '%Y%m%d%H%M%S'))
    WHEN regexp_matches(t, '[-/. ].*[-/. ]') THEN
        list_transform([date_parts(t)], lambda p: parts_micros(p, date_order))[1] END;


-- JSON. A value is kept as its JSON text, so that "12" and 12 stay apart.

CREATE MACRO unquote(x) AS
    CASE WHEN x NOT LIKE '"%' THEN x
         WHEN contains(x, '\') THEN coalesce(json_extract_string(try_cast(x AS JSON), '$'), x)
         ELSE x[2:-2] END;

CREATE MACRO json_map(t) AS CASE WHEN t LIKE '{%' THEN
    try_cast(try_cast(t AS JSON) AS MAP(VARCHAR, JSON))::MAP(VARCHAR, VARCHAR) END;
CREATE MACRO json_list(t) AS CASE WHEN t LIKE '[%' THEN
    try_cast(try_cast(t AS JSON) AS JSON[])::VARCHAR[] END;

-- pandas writes a dict or a list into a CSV cell as Python prints it: {'a': np.float64(1.5)}.
CREATE MACRO from_python(t) AS replace(t, '''', '"')
    .regexp_replace('(?:np\.\w+|array)\(([^)]*?)(?:,\s+dtype=\w+)?\)', '\1', 'g')
    .regexp_replace('(": |\[|, )(?:np\.)?True_?\b', '\1true', 'g')
    .regexp_replace('(": |\[|, )(?:np\.)?False_?\b', '\1false', 'g')
    .regexp_replace('(": |\[|, )(?:None|nan)\b', '\1null', 'g');

-- NumPy prints an array with no commas: [ 1.  -0.5].
CREATE MACRO from_numpy(t) AS regexp_replace(t, '(\[)\s+|\s+(\])', '\1\2', 'g')
    .regexp_replace('\s+', ', ', 'g')
    .regexp_replace('(\d)\.(\D)', '\1.0\2', 'g');

CREATE MACRO as_json(t) AS CASE
    WHEN contains(t, '"') THEN ltrim(t)
    WHEN t LIKE '(%,%)' THEN from_python('[' || t[2:-2] || ']')
    WHEN regexp_full_match(t, '\[[^,'']*\]') THEN from_python(from_numpy(t))
    WHEN regexp_matches(t, '[''TFNp]') THEN from_python(regexp_replace(t, '''\s+''', ''', ''', 'g'))
    ELSE ltrim(t) END;


-- What a cell looks like, given its plain number `n`. survey.py lists what the answers mean.

CREATE MACRO date_look(t) AS CASE
    WHEN is_iso(t) THEN 'iso'
    WHEN is_compact(t) THEN 'date'
    WHEN regexp_matches(t, '^\w+[-/., ]+\w+[-/., ]+\d') THEN list_transform(
        list_transform([date_parts(t).day],
                       lambda day: [to_day(day, 'day_first'), to_day(day, 'month_first')]),
        lambda days: CASE
            WHEN days[1] = days[2] THEN 'date' WHEN days[1] <> days[2] THEN 'either_order'
            WHEN days[1] IS NOT NULL THEN 'day_first' WHEN days[2] IS NOT NULL THEN 'month_first'
        END)[1] END;

CREATE MACRO look(t, n) AS CASE
    WHEN n IS NOT NULL THEN CASE
        WHEN t LIKE '%.___' AND fits_comma(t) THEN 'dotted'
        WHEN isinf(n) THEN 'infinite'
        WHEN n <> floor(n) THEN 'decimal'
        WHEN contains(t, '.') THEN 'whole'
        WHEN t LIKE '-0%' THEN 'decimal'  -- no code has a sign
        WHEN t LIKE '0_%' THEN 'zero_led'
        ELSE 'integer' END
    WHEN t = 'NA' THEN 'na'
    WHEN is_missing(t) THEN 'missing'
    WHEN boolean_word(t) IS NOT NULL THEN 'boolean'
    WHEN t LIKE '[%' OR t LIKE '{%' THEN
        CASE WHEN json_valid(t) OR contains(t, ' ... ') THEN 'nested' ELSE 'text' END
    WHEN regexp_full_match(t, '[A-Z]{2,5}') THEN 'capitals'
    WHEN NOT regexp_matches(t, '\d') THEN 'text'
    WHEN fits_comma(t) AND fits_point(t) THEN
        CASE WHEN contains(t, ',') THEN 'either_mark' WHEN contains(t, '.') THEN 'dotted'
             ELSE 'spaced' END
    WHEN fits_comma(t) AND contains(t, ',') THEN
        CASE WHEN contains(t, '.') THEN 'grouped_comma' ELSE 'comma' END
    WHEN fits_point(t) THEN 'grouped_point'
    WHEN fits_comma(t) OR regexp_full_match(t,
        '\(?[-+]?[$€£¥]? ?-?\d[\d.,]* ?[-%$€£¥)]|-?[$€£¥] ?-?\d[\d.,]*') THEN 'amount'
    ELSE coalesce(date_look(t), 'text') END;

CREATE MACRO id_look(t) AS CASE
    WHEN NOT contains(t, '.') THEN
        CASE WHEN try_cast(t AS BIGINT) IS NULL THEN 'text' ELSE 'integer' END
    WHEN without_point_zero(t) <> t THEN 'whole'
    WHEN regexp_full_match(t, '\d\.\d+[eE]\+\d\d') THEN 'rounded'
    WHEN plain_number(t) IS NOT NULL THEN 'decimal'
    ELSE 'text' END;
