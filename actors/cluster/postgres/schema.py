"""The tables and functions in Postgres. A released migration is never edited; a new one is added.

Each function is one statement and so one transaction. No lock is held between two round trips,
so a node that freezes holds none.
"""

from cellkeep.actors.cluster.store import LANES

LEASE_SECONDS = 5.0

_TABLES = """
CREATE TABLE cellkeep_cluster (version int NOT NULL);
INSERT INTO cellkeep_cluster VALUES (0);
CREATE TABLE cellkeep_imports (token text PRIMARY KEY);
CREATE TABLE cellkeep_members (
    id text PRIMARY KEY, term bigint GENERATED ALWAYS AS IDENTITY, expires_at timestamptz NOT NULL,
    slots int[] NOT NULL DEFAULT '{}', record text NOT NULL DEFAULT '{}');
CREATE TABLE cellkeep_lanes (
    member text REFERENCES cellkeep_members ON DELETE CASCADE, lane int,
    batch bigint NOT NULL DEFAULT 0, refused text[] NOT NULL DEFAULT '{}',
    PRIMARY KEY (member, lane));
CREATE TABLE cellkeep_sessions (
    id text COLLATE "C" PRIMARY KEY, slot int NOT NULL, version bigint NOT NULL,
    folded_id text NOT NULL, status text NOT NULL, agent text, has_failed boolean NOT NULL,
    updated_at float8 NOT NULL, wake_at float8, labels text[] NOT NULL, size bigint NOT NULL,
    entry text NOT NULL, parent text);
CREATE INDEX ON cellkeep_sessions (updated_at, id);
CREATE INDEX ON cellkeep_sessions (slot) WHERE wake_at IS NOT NULL;
CREATE TABLE cellkeep_log (
    id text COLLATE "C", version bigint, body bytea NOT NULL, PRIMARY KEY (id, version));
ALTER TABLE cellkeep_log ALTER body SET STORAGE EXTERNAL, SET (toast_tuple_target = 8160);
CREATE TABLE cellkeep_pending (
    id text COLLATE "C", seq bigint, asked_at float8 NOT NULL, body text NOT NULL,
    PRIMARY KEY (id, seq));
CREATE INDEX ON cellkeep_pending (asked_at, id, seq);
CREATE TABLE cellkeep_failures (
    id text COLLATE "C" NOT NULL, failed_at float8 NOT NULL, body text NOT NULL);
CREATE INDEX ON cellkeep_failures (id);
CREATE TABLE cellkeep_usage (
    id text COLLATE "C", hour bigint, digest uuid, what text COLLATE "C" NOT NULL, calls bigint,
    input bigint, output bigint, cached bigint, reasoning bigint, estimated bigint,
    PRIMARY KEY (id, hour, digest));
CREATE TABLE cellkeep_artifacts (
    id text COLLATE "C", hash text, part int, body bytea NOT NULL,
    uploader text REFERENCES cellkeep_members ON DELETE CASCADE, PRIMARY KEY (id, hash, part));
CREATE INDEX ON cellkeep_artifacts (uploader) WHERE uploader IS NOT NULL;
CREATE TABLE cellkeep_used_ids (key text NOT NULL, body bytea NOT NULL);
CREATE INDEX ON cellkeep_used_ids (key);
"""

# An acknowledged commit must outlive a crash of Postgres, whatever its default is.
_BE_DURABLE = """IF current_setting('synchronous_commit') = 'off' THEN
        PERFORM set_config('synchronous_commit', 'on', true);
    END IF;"""

_UPDATE = f"""
CREATE FUNCTION cellkeep_update(me text, wanted int[], told text, joins boolean, may_expel boolean)
RETURNS boolean LANGUAGE plpgsql AS $body$ BEGIN
    {_BE_DURABLE}
    PERFORM pg_advisory_xact_lock('cellkeep_members'::regclass::oid::bigint);
    IF joins THEN
        INSERT INTO cellkeep_members (id, expires_at) VALUES (me, now()) ON CONFLICT DO NOTHING;
        INSERT INTO cellkeep_lanes SELECT me, generate_series(0, {LANES - 1})
            ON CONFLICT DO NOTHING;
    END IF;
    -- After a restart of Postgres, every node first gets the time to connect again.
    IF may_expel AND pg_postmaster_start_time() < clock_timestamp() - interval '3 s' THEN
        BEGIN
            PERFORM set_config('lock_timeout', '200ms', true);
            DELETE FROM cellkeep_members WHERE id != me AND expires_at < clock_timestamp();
        EXCEPTION WHEN lock_not_available THEN NULL;
        END;
    END IF;
    UPDATE cellkeep_members SET record = told,
        expires_at = clock_timestamp() + interval '{LEASE_SECONDS} s',
        slots = ARRAY(SELECT unnest(wanted) EXCEPT
            SELECT unnest(slots) FROM cellkeep_members WHERE id != me)
    WHERE id = me;
    RETURN FOUND;
END $body$;
"""

# Its bodies are cut out of one parameter. It gives the sessions that had another version.
_APPLY = """
CREATE FUNCTION cellkeep_apply(changes jsonb, bodies bytea)
RETURNS text[] LANGUAGE plpgsql AS $body$
DECLARE c record; refused text[] = '{}';
BEGIN
    FOR c IN SELECT * FROM jsonb_to_recordset(changes) AS c(
        id text, kind text, version bigint, start int, length int, slot int, folded_id text,
        status text, agent text, has_failed boolean, updated_at float8, wake_at float8,
        labels text[], size bigint, entry text, pending jsonb, uploaded text[], kept text[],
        key text, parent text, failures jsonb, usage jsonb)
    LOOP
        IF c.kind = 'delete' THEN
            DELETE FROM cellkeep_sessions
                WHERE id = c.id AND version = coalesce(c.version, version);
            IF NOT FOUND AND c.version > 0 THEN refused = refused || c.id; CONTINUE; END IF;
            IF NOT FOUND AND c.version = 0 THEN CONTINUE; END IF;
            INSERT INTO cellkeep_used_ids
                SELECT c.key, substr(bodies, c.start, c.length) WHERE c.length > 0;
        ELSIF c.kind = 'sweep' THEN
            PERFORM FROM cellkeep_sessions WHERE id = c.id AND version = c.version FOR UPDATE;
        ELSIF c.version = 0 THEN
            INSERT INTO cellkeep_sessions VALUES (
                c.id, c.slot, 1, c.folded_id, c.status, c.agent, c.has_failed, c.updated_at,
                c.wake_at, c.labels, c.size, c.entry, c.parent) ON CONFLICT DO NOTHING;
        ELSE
            UPDATE cellkeep_sessions SET version = version + 1, status = c.status, agent = c.agent,
                has_failed = c.has_failed, updated_at = c.updated_at, wake_at = c.wake_at,
                labels = c.labels, size = c.size, entry = c.entry, parent = c.parent
            WHERE id = c.id AND version = c.version;
        END IF;
        IF c.kind != 'delete' AND NOT FOUND THEN refused = refused || c.id; CONTINUE; END IF;
        IF c.kind IN ('image', 'delete') THEN
            DELETE FROM cellkeep_log WHERE id = c.id;
        END IF;
        IF c.kind IN ('image', 'log') THEN
            INSERT INTO cellkeep_log
                VALUES (c.id, c.version + 1, substr(bodies, c.start, c.length));
        END IF;
        IF c.pending IS NOT NULL THEN
            DELETE FROM cellkeep_pending WHERE id = c.id;
            INSERT INTO cellkeep_pending SELECT c.id, * FROM jsonb_to_recordset(c.pending)
                AS call(seq bigint, asked_at float8, body text);
        END IF;
        IF c.failures IS NOT NULL THEN
            DELETE FROM cellkeep_failures WHERE id = c.id;
            INSERT INTO cellkeep_failures SELECT c.id, * FROM jsonb_to_recordset(c.failures)
                AS failure(failed_at float8, body text);
        END IF;
        IF c.kind = 'delete' THEN
            DELETE FROM cellkeep_usage WHERE id = c.id;
        ELSIF c.usage IS NOT NULL THEN
            INSERT INTO cellkeep_usage SELECT c.id, (u->0)::bigint,
                encode(substr(sha256(convert_to(u->>1, 'UTF8')), 1, 16), 'hex')::uuid, u->>1,
                (u->2)::bigint, (u->3)::bigint, (u->4)::bigint, (u->5)::bigint, (u->6)::bigint,
                (u->7)::bigint FROM jsonb_array_elements(c.usage) AS u
            ON CONFLICT (id, hour, digest) DO UPDATE SET calls = excluded.calls,
                input = excluded.input, output = excluded.output, cached = excluded.cached,
                reasoning = excluded.reasoning, estimated = excluded.estimated;
        END IF;
        IF c.uploaded IS NOT NULL THEN
            UPDATE cellkeep_artifacts SET uploader = NULL
                WHERE id = c.id AND hash = ANY(c.uploaded);
        END IF;
        IF c.kept IS NOT NULL THEN
            DELETE FROM cellkeep_artifacts WHERE id = c.id AND hash != ALL(c.kept);
        END IF;
    END LOOP;
    RETURN refused;
END $body$;
"""

# The first statement is the fence. It locks the member's row, so that an expulsion comes wholly
# before or after. A mere look at the lease could pass while another node took the session over.
_WRITE = f"""
CREATE FUNCTION cellkeep_write(me text, own_lane int, number bigint, changes jsonb, bodies bytea)
RETURNS text LANGUAGE plpgsql AS $body$
DECLARE last cellkeep_lanes; lost text[];
BEGIN
    UPDATE cellkeep_lanes SET batch = number, refused = '{{}}'
        WHERE member = me AND lane = own_lane AND batch < number;
    IF NOT FOUND THEN
        SELECT * INTO last FROM cellkeep_lanes WHERE member = me AND lane = own_lane;
        IF NOT FOUND THEN RETURN NULL; END IF;
        RETURN json_build_object('refused', last.refused);
    END IF;
    {_BE_DURABLE}
    lost = cellkeep_apply(changes, bodies);
    IF lost != '{{}}' THEN
        UPDATE cellkeep_lanes SET refused = lost WHERE member = me AND lane = own_lane;
    END IF;
    RETURN json_build_object('refused', lost);
END $body$;
"""

MIGRATIONS = (_TABLES + _UPDATE + _APPLY + _WRITE,)


def migration_to(version: int) -> str:
    """Nodes that start together may each send it, and only the first does anything."""
    return f"""DO $migration$ DECLARE known int = 0; BEGIN
        PERFORM pg_advisory_xact_lock(hashtext('cellkeep_cluster'));
        IF EXISTS (SELECT FROM pg_tables
            WHERE tablename = 'cellkeep_cluster' AND schemaname = current_schema()
        ) THEN
            SELECT version INTO known FROM cellkeep_cluster;
        END IF;
        IF known < {version} THEN
            {MIGRATIONS[version - 1]}
            UPDATE cellkeep_cluster SET version = {version};
        END IF;
    END $migration$"""
