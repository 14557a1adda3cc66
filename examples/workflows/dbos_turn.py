"""A DBOS workflow that runs one turn: `python dbos_turn.py WORKFLOW_ID SESSION TEXT`."""

import os
import sys
import time

from dbos import DBOS, SetWorkflowID

from cellkeep import connect_blocking

DBOS(config={"name": "turns", "system_database_url": os.environ.get("DBOS_DATABASE_URL")})


@DBOS.step(retries_allowed=True, max_attempts=3, interval_seconds=0.5)
def run_turn(session_id: str, text: str, run_id: str) -> str:
    with connect_blocking(os.environ["CELLKEEP_URL"]) as client:
        session = client.session(session_id)
        turn = session.execute(text, run_id=run_id)
        # DBOS runs no further step of a cancelled workflow, so this one has to look for itself.
        while (result := session.read_turn(turn.id).result).seq is None:
            if DBOS.get_workflow_status(DBOS.workflow_id).status == "CANCELLED":
                session.interrupt(turn.id)
            time.sleep(0.2)
        return result.text


@DBOS.step(retries_allowed=True, max_attempts=10)
def give_up(session_id: str, run_id: str) -> None:
    """Either the entry can never start, or it did start and is stopped."""
    with connect_blocking(os.environ["CELLKEEP_URL"]) as client:
        session = client.session(session_id)
        if session.abandon(run_id).run is not None:
            session.interrupt(run_id)


@DBOS.workflow()
def turn(session_id: str, text: str) -> str:
    run_id = DBOS.workflow_id  # Outside the step, so each attempt sends the same one.
    try:
        return run_turn(session_id, text, run_id)
    except Exception:
        give_up(session_id, run_id)
        raise


if __name__ == "__main__":
    workflow_id, session_id, text = sys.argv[1:]
    DBOS.launch()
    try:
        with SetWorkflowID(workflow_id):
            print(turn(session_id, text))
    finally:
        DBOS.destroy()
