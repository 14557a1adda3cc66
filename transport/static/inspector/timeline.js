// Runs as bars. Each turn has its own time scale, because turns lie far apart.
import { checkpointButtons } from "./checkpoints.js";
import { badge, button, clock, duration, empty, fill, h, keyed, table } from "./dom.js";

const RUNS = 20;
const ENTRIES = {
  execute: "won the entry", resume: "won the resume", retry: "won the retry", spawn: "spawned by its parent",
  alarm: "started by an alarm", continue: "continued after a wait", recover: "recovered after a restart",
};

export function timelineTab(session) {
  const [turns, points] = [h("div"), h("div")];
  let limit = RUNS;
  const more = button("Show earlier runs", () => ((limit += RUNS), onSnapshot()));
  more.hidden = true;

  async function onSnapshot() {
    const [{ runs }, { checkpoints }] = await Promise.all([
      session.call("runs", { limit }),
      session.call("checkpoints", { limit: 2 * limit }),
    ]);
    const events = runs.length ? await eventsAfter(session, runs[0].start_seq - 1) : [];
    const byRun = Map.groupBy(events, (event) => event.run_id);
    const groups = [...Map.groupBy(runs, (run) => run.turn_id).values()].reverse();
    fill(turns, runs.length ? groups.map((group) => drawTurn(group, byRun)) : empty("No runs yet."));
    more.hidden = runs.length < limit;
    keyed(points, checkpoints.length ? [checkpoints] : [], (all) => String(all.map(({ id }) => id)), (all) =>
      h("div", h("h2", "Checkpoints"), table(["Id", "Kind", "Messages", "Time", ""], all.toReversed().map((point) => [
        point.id, point.kind, point.message_count, clock(point.time),
        h(".row", checkpointButtons(session, () => point.id)),
      ]))),
    );
  }
  return { nodes: h(".scroll", { tabindex: 0 }, turns, more, points), onSnapshot };
}

async function eventsAfter(session, after) {
  const page = await session.call("read_events", { after, limit: 5000 });
  if (page.events[0]?.type === "reset") return [];
  return page.more ? [...page.events, ...(await eventsAfter(session, page.cursor))] : page.events;
}

function drawTurn(runs, byRun) {
  const endOf = (run) => run.ended_at ?? Date.now() / 1000;
  const [start, end] = [runs[0].started_at, Math.max(...runs.map(endOf))];
  const percent = (seconds) => `${Math.min(100, Math.max(0, (100 * seconds) / (end - start || 1)))}%`;

  function lane(kind, label, from, to, tone) {
    const bar = h(".bar", { "data-tone": tone, title: duration(to - from) });
    Object.assign(bar.style, { left: percent(from - start), width: percent(Math.min(to, end) - from) });
    return h(`.lane${kind}`, h("span", { title: label }, label), h(".track", bar));
  }

  const input = byRun.get(runs[0].id)?.findLast((event) => event.message?.role === "user")?.message.text;
  const title = h("strong.grow", input?.slice(0, 100) ?? `Turn ${runs[0].turn_id}`);
  return h("section.turn", h(".row", title, h("span.quiet", `${clock(start)} · ${duration(end - start)}`)),
    runs.map((run) => {
      const events = byRun.get(run.id) ?? [];
      return [
        h(".row.outcome", badge(run.status), h("span.quiet", story(run, events))),
        lane("", `run ${run.id}`, run.started_at, endOf(run), run.status),
        spans(run, events).map(([label, from, to, tone]) => lane(".inner", label, from, to, tone)),
      ];
    }),
  );
}

function story(run, events) {
  const cut = events.find((event) => event.type === "run_terminated");
  const ending = cut && (cut.reason === "recovered" ? "lost with its process" : `superseded by ${cut.by}`);
  const caller = run.caller && `for ${run.caller}`;
  return [ENTRIES[run.entry], caller, ending, run.error?.message].filter(Boolean).join(" · ");
}

function spans(run, events) {
  const found = [];
  let stepBegan = run.started_at;
  let callsBegan = run.started_at;
  for (const { type, time, message, name } of events) {
    if (type === "step_recorded") found.push([`step ${name}`, stepBegan, time, "tool"]);
    else if (message?.role === "assistant") found.push(["reply", stepBegan, (callsBegan = time), "model"]);
    else if (message?.role === "tool") {
      found.push([`${message.name}: ${message.outcome}`, callsBegan, time, message.outcome === "ok" ? "tool" : message.outcome]);
    } else continue;
    stepBegan = time;
  }
  return found;
}
