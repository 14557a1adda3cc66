// A session's turns, one of which is open and shows its trace.
import { button } from "./actions.js";
import { forkButton, retryButton } from "./checkpoints.js";
import { spanDetails } from "./details.js";
import { h } from "./dom.js";
import { loader } from "./loading.js";
import { badge, dotted, empty, loaded, needsAdmin, pager, quiet, sessionHref } from "./parts.js";
import { kept, scroller, seek } from "./place.js";
import { drawWaterfall } from "./timeline.js";
import { clock, duration, tokens } from "./words.js";

const TURNS_IN_A_PAGE = 20;
const REWOUND = { all: "rewound", some: "partly rewound" };

/** Whether the list has a whole page beyond that turn. */
const isPast = (listed, turnId) => listed.slice(0, -TURNS_IN_A_PAGE).some(({ id }) => id === turnId);

export function traceTab(context) {
  const { app, session, name } = context;
  const details = spanDetails(context);
  let [turnId, spanId] = [];
  // Whether the server must find the page that the open span is on.
  let isSeeking = false;
  const pageOf = (turn) => name(`trace page ${turn}`);

  const turns = loader(async () => {
    const listed = [];
    let page = { has_more: true };
    // New turns must not push out those that the reader has paged back to.
    const passed = kept.get(name("turns before"));
    do {
      page = await session.call("_turns", { before: listed.at(-1)?.id });
      listed.push(...page.turns);
    } while (page.has_more && passed && !isPast(listed, passed));
    return { listed, hasMore: page.has_more };
  });
  const trace = loader(async () => {
    const turn_id = turnId ?? (await session.call("snapshot", { limit: 0 })).run?.turn_id;
    const seeks = isSeeking && spanId;
    const first = seeks ? undefined : kept.get(pageOf(turn_id), 0);
    const answer = turn_id && app.can("admin") ? await session.call("_trace", { turn_id, span_id: spanId, first }) : {};
    if (isSeeking && seeks === spanId) (isSeeking = false), kept.store(pageOf(turn_id), answer.first);
    details.show(answer.open);
    return answer;
  }, () => [turnId, kept.get(pageOf(turnId))]);

  function drawTitle(turn, isOpen) {
    const length = turn.ended_at && duration(turn.ended_at - turn.started_at, 2);
    return h("a.turn-title", { href: sessionHref(session.id, "trace", turn.id), "aria-current": isOpen && "true" },
      h(".row", h("strong.grow", turn.title || "A turn with no new message"), turn.rewound && badge(REWOUND[turn.rewound], "waiting"), badge(turn.status)),
      quiet(dotted(turn.agent, clock(turn.started_at), length, tokens(turn.usage))),
      !isOpen && turn.error && h(".error.gist", turn.error.message),
    );
  }

  function drawTrace(data) {
    const { turn, spans, checkpoint_id, last_trouble } = data;
    const again = { agent: turn.agent, context: data.context };
    const hrefOf = (span) => sessionHref(session.id, "trace", turn.id, ...(span.id === spanId ? [] : [span.id]));
    function turnTo(first) {
      // A newer turn must not take the place of the one that the reader is paging through.
      if (!turnId) location.replace(sessionHref(session.id, "trace", turn.id));
      isSeeking = false;
      kept.set(pageOf(turn.id), first);
      trace.refresh();
    }
    const pages = (where) => pager(data, spans.length, where, turnTo);
    const isOffThePage = last_trouble && !spans.some(({ id }) => id === last_trouble.id);
    return [
      h(".row.actions",
        data.is_newest && retryButton(session, turn.run_id, turn.status, "trace"),
        checkpoint_id === null
          ? quiet("Its start is no longer in the transcript, so it cannot be forked.")
          : forkButton(session, turn.id, () => ({ ...again, checkpoint_id }), { label: "Fork and try again", runs: true }),
        isOffThePage && h("a", { href: hrefOf(last_trouble) }, `Go to the last failure, in ${last_trouble.name}`),
      ),
      data.is_trimmed && h("p.quiet", "Retention has dropped some of this turn's records."),
      pages("top"),
      drawWaterfall(spans, data.now, hrefOf, (span) => span.id === spanId && data.open?.id === spanId && details.draw(data.open, data.now, again)),
      pages("bottom"),
    ];
  }

  function drawTurns({ listed, hasMore }) {
    const open = trace.error ? null : trace.data?.turn;
    const shown = open && !listed.some(({ id }) => id === open.id) ? [open, ...listed] : listed;
    const showMore = () => (kept.set(name("turns before"), listed.at(-1).id), turns.refresh());
    return [
      !app.can("admin") && needsAdmin("A trace shows your instructions and code."),
      trace.error && loaded(trace),
      shown.length === 0 && empty("No turn has run in this session yet."),
      shown.map((turn) => {
        const isOpen = turn.id === open?.id;
        return h("section.turn", { key: turn.id, "data-anchor": turn.id }, drawTitle(isOpen ? open : turn, isOpen), isOpen && drawTrace(trace.data));
      }),
      hasMore && button("Show earlier turns", showMore),
    ];
  }

  return {
    show(turn, span) {
      // A reload, or a return from another tab, leaves the reader where they had scrolled to.
      if (kept.get(name("trace place")) !== `${turn} ${span}`) (isSeeking = Boolean(span)), seek(span ?? turn);
      kept.set(name("trace place"), `${turn} ${span}`);
      [turnId, spanId] = [turn, span];
    },
    refresh: () => (turns.refresh(), trace.refresh()),
    tick: (isActive) => isActive && trace.data?.is_newest && trace.refresh(),
    draw: () => scroller(name("trace"), { role: "group", "aria-label": "Turns" }, loaded(turns, drawTurns)),
  };
}
