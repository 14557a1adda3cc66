"""DBOS on SQLite. A turn is a workflow; its input and its three steps' outputs are the messages."""

import concurrent.futures
import time

from dbos import DBOS
from workload import DELTA, DELTAS, QUESTION, REPLY, RESULT, arguments, report

folder, at_once, in_a_row, turns = arguments()
DBOS(
    config={
        "name": "bench",
        "system_database_url": f"sqlite:///{folder}/dbos.sqlite",
        "log_level": "ERROR",
    }
)
streamed = []


@DBOS.step()
def model(history):
    streamed.extend([DELTA] * DELTAS)
    return REPLY


@DBOS.step()
def lookup():
    return RESULT


@DBOS.workflow()
def turn(session, question):
    history = [*histories[session], question]
    history.append(model(history))
    history.append(lookup())
    histories[session] = [*history, model(history)]


def converse(lane):
    for number in range(in_a_row):
        histories[session := f"{lane}-{number}"] = []
        for _ in range(turns):
            turn(session, QUESTION)


histories = {}
DBOS.launch()
began = time.perf_counter()
with concurrent.futures.ThreadPoolExecutor(at_once) as threads:
    list(threads.map(converse, range(at_once)))
seconds = time.perf_counter() - began
stored = sum(1 + len(DBOS.list_workflow_steps(flow.workflow_id)) for flow in DBOS.list_workflows())
report(seconds, len(streamed), stored)
DBOS.destroy()
