"""The table `usage`, for a file from before format 4: from its runs and its records of calls."""

_KINDS = ("input", "output", "cached", "reasoning", "estimated")


def _each(form: str) -> str:
    return ", ".join(form.format(kind=kind, place=place) for place, kind in enumerate(_KINDS))


_CALLS = f"""SELECT run, json_extract(call.body, '$[1]') AS time,
    (SELECT json_extract(body, '$[0]') FROM _ck_texts WHERE digest = setup) AS model,
    {_each("coalesce(json_extract(call.body, '$[4][{place}]'), 0) AS {kind}")}
    FROM _ck_model_calls AS call"""
_NO_CALLS = f"SELECT 0 AS run, 0 AS time, '' AS model, {_each('0 AS {kind}')} WHERE 0"
_REST = "max(0, coalesce(json_extract(body, '$.usage.{kind}_tokens'), 0) - coalesce({kind}, 0))"


def query(*, has_model_calls: bool) -> str:
    """What a run has spent beyond its records counts as one call, of an unknown model."""
    return f"""WITH calls AS ({_CALLS if has_model_calls else _NO_CALLS}),
        recorded AS (SELECT run, {_each("sum({kind}) AS {kind}")} FROM calls GROUP BY run),
        spent AS (
            SELECT body, time, model, {_each("{kind}")} FROM calls JOIN _ck_runs ON number = run
            UNION ALL SELECT body, json_extract(body, '$.started_at'), '', {_each(_REST)}
            FROM _ck_runs LEFT JOIN recorded ON run = number)
        SELECT CAST(coalesce(time, 0) / 3600 AS INTEGER) AS hour,
            json_array(json_extract(body, '$.agent'), model) AS what, count(*) AS calls,
            {_each("sum({kind}) AS {kind}")}
        FROM spent WHERE input OR output GROUP BY 1, 2"""
