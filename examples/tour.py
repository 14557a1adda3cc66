"""The tour of `cellkeep demo`, in a terminal. It exits non-zero if a promise fails."""

import contextlib
import subprocess
import sys

import httpx2

import cellkeep


def kill_mid_reply(http: httpx2.Client, url: str) -> dict:
    pid, seqs = http.get("/demo").json()["pid"], []
    evidence = [f"Process {pid} is streaming a reply."]
    with cellkeep.connect_blocking(url) as client:
        session = client.session("tour-kill")
        for event in session.execute("Tell me a story.", agent="storyteller").events():
            if event.seq:
                seqs.append(event.seq)
            elif len(evidence) == 1:
                evidence.append(
                    f"kill -9 {pid}, after event {seqs[-1]} and the text {event.text!r}"
                )
                with contextlib.suppress(httpx2.TransportError):  # The dead do not answer.
                    http.post("/demo/kill")
        snapshot = session.snapshot()
    successor = http.get("/demo").json()["pid"]
    evidence.append(f"Process {successor} finished it. This client saw events {seqs}.")
    whole = snapshot.status == "completed" and snapshot.message_count == 2
    gapless = seqs == list(range(1, snapshot.seq + 1))
    return {"held": whole and gapless and successor != pid, "evidence": evidence}


def tour(url: str) -> bool:
    held = []
    with httpx2.Client(base_url=url, timeout=60, trust_env=False) as http:
        for stop in http.get("/demo").json()["stops"]:
            print(f"\n{stop['title']}: {stop['text']}")
            if stop["name"] == "kill":
                outcome = kill_mid_reply(http, url)
            else:
                outcome = http.post(f"/demo/{stop['name']}").raise_for_status().json()
            print(*outcome["evidence"], "HELD" if outcome["held"] else "BROKEN", sep="\n")
            held.append(outcome["held"])
    return all(held)


if __name__ == "__main__":
    command = [sys.executable, "-m", "cellkeep", "demo", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as demo:
        try:
            sys.exit(0 if tour(demo.stdout.readline().split()[-1]) else 1)
        finally:
            demo.terminate()
