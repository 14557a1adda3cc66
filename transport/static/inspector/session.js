// One session: its stream, and the tab that the address names.
import { cellTab } from "./cell.js";
import { chatTab } from "./chat.js";
import { h, redraw } from "./dom.js";
import { drawHeading } from "./heading.js";
import { loader, poll, setOnline } from "./loading.js";
import { empty, sessionHref } from "./parts.js";
import { alarmsTab, eventsTab, stateTab } from "./panels.js";
import { kept } from "./place.js";
import { sharedTab } from "./shared.js";
import { traceTab } from "./trace.js";
import { inWords } from "./words.js";

const MESSAGES = 200;
const WHILE_ACTIVE_MS = 700;

// A tab has `draw`. It may have `show`, which gets the rest of the address, and `refresh`, which
// follows each stored event. `tick` is for what no event tells of.
const TABS = {
  chat: ["Chat", chatTab],
  trace: ["Trace", traceTab],
  cell: ["Cell", cellTab],
  state: ["State", stateTab],
  shared: ["Shared", sharedTab],
  alarms: ["Alarms", alarmsTab],
  events: ["Events", eventsTab],
};

export function sessionView(app, id) {
  const session = app.client.session(id);
  const limit = () => kept.get(`${id} messages`, MESSAGES);
  const tabs = {};
  let current = "chat";
  let stopWatching = () => {};
  let failure = null;

  const facts = loader(async () => {
    const messages = current === "chat" ? Math.max(limit(), context.view?.messages.length ?? 0) : 0;
    const [snapshot, annotations] = await Promise.all([session.call("snapshot", { limit: 0 }), session.call("_annotations", { messages })]);
    return { ...snapshot, annotations };
  });
  const doing = loader(() => session.call("_doing"));
  const methods = loader(async () => (app.can("invoke") ? (await session.call("_methods")).methods : []));
  const context = { app, session, facts, doing, methods, view: null, showEarlier, name: (what) => `${id} ${what}` };

  function refresh() {
    facts.refresh();
    if (app.can("admin")) doing.refresh();
    tabs[current]?.refresh?.();
  }

  function watch() {
    stopWatching();
    stopWatching = session.watch(
      (view, events) => {
        context.view = view;
        redraw();
        // A rewind may go back past all that the page holds.
        if (events.some((event) => event.type === "rewound")) watch();
        if (events.some((event) => event.seq || event.type === "reset")) refresh();
      },
      {
        presence: false,
        limit: limit(),
        onStatus(status, error) {
          failure = status === "failed" ? error : null;
          setOnline("session", status !== "reconnecting");
          if (error?.code === "unauthorized") location.reload();
          if (status === "live") methods.refresh(), refresh();
        },
      },
    );
  }

  function showEarlier() {
    kept.set(`${id} messages`, context.view.messages.length + MESSAGES);
    watch();
  }

  const stopPolling = poll(() => {
    const isActive = facts.data?.status === "active";
    if (isActive && app.can("admin")) doing.refresh();
    tabs[current].tick?.(isActive);
  }, WHILE_ACTIVE_MS);
  watch();
  methods.refresh();

  function drawTabs() {
    const hasCell = methods.data?.length > 0 || facts.data?.cell || current === "cell";
    const links = Object.entries(TABS).filter(([name]) => name !== "cell" || hasCell).map(([name, [label]]) =>
      h("a", { key: name, href: sessionHref(id, name, ...kept.get(`${id} ${name} address`, [])), "aria-current": name === current && "page" }, label),
    );
    return h("nav.tabs", { "aria-label": "Views" }, links);
  }

  return {
    show(name, ...rest) {
      current = name === "timeline" ? "trace" : Object.hasOwn(TABS, name) ? name : "chat";
      context.tab = current;
      // A tab's link leads back to where the reader was in it. On the tab itself it leads to its top.
      for (const [other, tab] of Object.entries(tabs)) kept.set(`${id} ${other} address`, other === current ? null : tab.address);
      const tab = (tabs[current] ??= TABS[current][1](context));
      tab.address = rest;
      tab.show?.(...rest);
      refresh();
    },
    draw() {
      if (failure) return empty(h("span.error", inWords(failure)), " ", h("a", { href: "#/" }, "Back to the sessions"));
      return [drawHeading(context, drawTabs()), tabs[current].draw()];
    },
    leave: () => (stopWatching(), stopPolling(), setOnline("session", true)),
  };
}
