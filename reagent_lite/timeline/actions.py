"""SQL that reads an action, what else was possible, and the probabilities, and checks them."""

from reagent_lite.timeline.reader import Reader
from reagent_lite.timeline.sql import case, double, finite, join_all, null
from reagent_lite.timeline.staging import ACTION_ROLES
from reagent_lite.timeline.survey import OFFER_ROLES

_FAMILY = (*ACTION_ROLES, *OFFER_ROLES)
# float32 arithmetic can put a certainty just above 1, and rounding can move a sum.
_ONE = 1 + 1e-6
_SUM_TOLERANCE = 0.05


def any_given(values: dict[str, str]) -> str:
    return join_all("OR", [f"{value} IS NOT NULL" for value in values.values()] or ["false"])


def read_actions(reader: Reader) -> tuple[dict[str, str], dict[str, str]]:
    """The action's columns, and the values that stand for it in the fingerprint."""
    plan, sql = reader.plan, reader.sql
    offers = _offers(reader, "possible_actions")
    action, features = _action(reader, "action", offers)
    acts = any_given(features)
    columns = {"action": action, "_acts": acts, "_no_offers": "false"}
    if plan.has("next_action"):
        columns["_own_next_action"] = _action(reader, "next_action", None)[0]
    if plan.action_kind == "continuous":
        for name, value in features.items():
            fails = f"{acts} AND NOT coalesce({finite(value)}, false)"
            reader.check(fails, "not_finite", f"action.{name}", value)
        columns["action_probability"] = _probability(reader, acts, null("DOUBLE"))
        return columns, features

    index = stated = reader.integer("action_index", "bad_action_index")
    if offers:
        given = f"{sql.size(offers)} > 0"
        found = sql.index_of(offers, action)
        index = case((acts, f"coalesce({stated}, {found})"))
        fails = f"{acts} AND {given} AND {found} IS NULL"
        shown = action if plan.action_kind == "discrete" else _shown(reader, features)
        reader.check(fails, "action_not_possible", "action", shown)
        chosen = sql.item(offers, stated)
        wrong = f"{stated} IS NOT NULL AND {chosen} IS DISTINCT FROM {action}"
        reader.check(f"{acts} AND {given} AND {wrong}", "bad_action_index", "action_index", stated)
        # Horizon empties the list on an episode's last row. Anywhere else that is a mistake.
        if plan.action_kind == "parametric":
            columns["_no_offers"] = f"NOT coalesce({given}, false)"
            columns["possible_actions"] = case((given, offers), (acts, sql.array([action])))
            index = case((given, index), (acts, "0"))
        else:
            columns["_no_offers"] = f"coalesce({sql.size(offers)} = 0, false)"
            columns["possible_actions"] = case((given, offers))
    if plan.action_kind == "parametric" or plan.has("action_index"):
        columns["action_index"] = f"CAST({index} AS BIGINT)"
    if offers and (after := _offers(reader, "possible_next_actions")):
        columns["_own_next_offers"] = case((f"{sql.size(after)} > 0", after))
    chance = null("DOUBLE")
    if plan.has("action_probabilities"):
        columns["action_probabilities"] = _distribution(reader, acts, offers)
        chance = sql.item(columns["action_probabilities"], index)
    columns["action_probability"] = _probability(reader, acts, chance)
    return columns, features


def _offers(reader: Reader, role: str) -> str | None:
    plan, sql = reader.plan, reader.sql
    names = reader.part.items(role)
    if plan.action_kind != "discrete":
        if names:
            first = sql.item(names[0], "0")
            reader.check(f"{sql.size(names[0])} > 0", "mixed_actions", role, first)
        wanted = plan.action_kind == "parametric" and plan.has(role)
        return reader.candidates(role, _FAMILY) if wanted else None
    if not plan.has(role):
        return None
    if names is None:
        return case(("false", sql.array(["''"])))
    offers = reader.add(sql.each(names[0], reader.cells.identifier(names[1])))
    # An empty item is left out by the filter, and a repeated one by `array_distinct`.
    distinct = sql.size(f"array_distinct({sql.where(offers, 'x IS NOT NULL')})")
    reader.check(f"{distinct} < {sql.size(offers)}", "bad_possible_actions", role, offers)
    return offers


def _action(reader: Reader, role: str, offers: str | None) -> tuple[str, dict[str, str]]:
    plan, cell = reader.plan, reader.part.cell(role)
    name = reader.cells.action(cell, plan.missing_words()) if cell else null("STRING")
    if plan.action_kind == "discrete":
        value = reader.add(name)
        if cell and cell.kind == "cell" and offers:
            # As written, if that is how possible_actions has it: NA or 1.0 can be a name.
            differs = f"{value} IS DISTINCT FROM {cell.sql}"
            listed = f"{reader.sql.index_of(offers, cell.sql)} IS NOT NULL"
            value = case((f"{differs} AND {listed}", cell.sql), otherwise=value)
        return value, {"": value}
    if cell:
        reader.check(f"{name} IS NOT NULL", "mixed_actions", role, name)
    features = reader.features(role, plan.action_features, _FAMILY)
    return case((any_given(features), reader.sql.struct(features))), features


def _shown(reader: Reader, features: dict[str, str]) -> str:
    pairs = (
        f"{reader.sql.text(name + '=')} || CAST({value} AS STRING)"
        for name, value in list(features.items())[:10]
    )
    return f"concat_ws(', ', {', '.join(pairs)})"


def _distribution(reader: Reader, acts: str, offers: str | None) -> str:
    sql, cells, role = reader.sql, reader.cells, "action_probabilities"
    items, by_action = reader.part.items(role), reader.part.fields(role)
    listed = case(("false", sql.array([double(0)])))
    if items:
        listed = sql.each(items[0], cells.number(items[1], plain=True))
    value = reader.add(case((f"{sql.size(listed)} > 0", listed)))
    if by_action and offers and reader.plan.action_kind == "discrete":
        chances = {name: cells.number(cell, plain=True) for name, cell in by_action.items()}
        of_x = case(*((f"x = {sql.text(name)}", chance) for name, chance in chances.items()))
        in_order = sql.each(offers, f"coalesce({of_x}, {double(0)})")
        value = f"coalesce({value}, {case((any_given(chances), in_order))})"
    elif by_action:
        given = any_given({name: cell.sql for name, cell in by_action.items()})
        reader.check(given, "bad_distribution", role, "'a map, with no names in possible_actions'")
    outside = sql.where(value, f"NOT coalesce(x >= 0 AND x <= {double(_ONE)}, false)")
    fails = [f"{sql.size(outside)} > 0", f"abs({sql.total(value)} - 1) > {double(_SUM_TOLERANCE)}"]
    if offers:
        fails.append(f"nullif({sql.size(offers)}, 0) <> {sql.size(value)}")
    reader.check(f"{acts} AND ({' OR '.join(fails)})", "bad_distribution", role, value)
    return value


def _probability(reader: Reader, acts: str, from_distribution: str) -> str:
    role = "action_probability"
    value = f"coalesce({reader.number(role, 'bad_probability')}, {from_distribution})"
    if reader.plan.action_kind == "continuous":  # a density
        fails = f"{acts} AND NOT ({value} > 0 AND {finite(value)})"
        reader.check(fails, "bad_density", role, value)
        return value
    fails = f"{acts} AND NOT ({value} > 0 AND {value} <= {double(_ONE)})"
    reader.check(fails, "bad_probability", role, value)
    return case((f"{value} > 1", double(1)), otherwise=value)
