// Going back to a checkpoint, from the chat or from the timeline.
import { ask, button, sessionHref } from "./dom.js";

export function checkpointButtons(session, locate) {
  async function rewind() {
    const checkpoint_id = await locate();
    const question = "Drop the later messages, put the state back, and run again from here?";
    if ((await ask(question, { confirm: "Rewind" })) !== null) await session.call("resume", { checkpoint_id });
  }
  async function fork() {
    const checkpoint_id = await locate();
    const options = { confirm: "Fork", field: "Session id", value: `${session.id}-fork` };
    const to = await ask("Copy the session up to here into a new one.", options);
    if (to) location.hash = sessionHref((await session.call("fork", { to, checkpoint_id })).id);
  }
  return [button("Rewind", rewind, ".small"), button("Fork", fork, ".small")];
}
