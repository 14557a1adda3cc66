// Start-up, the frame of the page, and which view the address names.
import { connect } from "../cellkeep.js";
import { button, clearNotices, drawNotices, holdMovedButtons, notify } from "./actions.js";
import { h, onRedraw, redraw, render } from "./dom.js";
import { failuresView } from "./failures.js";
import { keepFocus } from "./focus.js";
import { inboxView } from "./inbox.js";
import { listView } from "./list.js";
import { isOffline } from "./loading.js";
import { startMarkdown } from "./markdown.js";
import { outbox } from "./outbox.js";
import { empty, sessionHref, sessionLink } from "./parts.js";
import { restorePlace } from "./place.js";
import { sessionView } from "./session.js";
import { signIn, signOut } from "./signin.js";
import { tourView } from "./tour.js";
import { usageView } from "./usage.js";
import { counted, inWords, parseExactly } from "./words.js";

const root = document.getElementById("app");
const client = connect(new URL(".", location.href), { parse: parseExactly });
const app = { client };

// A view has `draw`. It may have `show`, which gets the rest of the address, and `leave`.
let view = null;
let address = [];

function switchTheme() {
  const { dataset } = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  dataset.theme = localStorage.theme = (dataset.theme || system) === "dark" ? "light" : "dark";
}

function readAddress() {
  try {
    return location.hash.split("/").slice(1).map(decodeURIComponent);
  } catch {
    return [];
  }
}

function viewFor([page, id]) {
  const own = app.ownSession;
  if (own && id !== own) return { draw: () => empty("Your token opens only ", sessionLink(own), ". Sign out to use another.") };
  if (!own && !app.can("admin")) return { draw: () => empty("You may open only your own sessions. Add #/s/ and the id of one to the address, and reload.") };
  if (page === "s" && id) return sessionView(app, id);
  if (page === "inbox" && app.inbox) return app.inbox;
  if (page === "failures" && app.inbox) return failuresView(app);
  if (page === "usage" && app.inbox) return usageView(app);
  if (page === "tour" && app.hasTour) return tourView(app);
  const tour = app.hasTour && empty(h("a", { href: "#/tour" }, "Take the tour"));
  return { isHome: true, draw: () => [h("h1.unseen", "cellkeep"), empty("Choose a session, or start one with New. Press / to search."), tour] };
}

function route() {
  const before = address;
  address = readAddress();
  const [page, id] = address;
  if (app.ownSession && page !== "s") return location.replace(sessionHref(app.ownSession));
  if (!view || page !== before[0] || id !== before[1]) {
    view?.leave?.();
    clearNotices();
    view = viewFor(address);
  }
  document.title = page === "s" && id ? `${id} · cellkeep` : "cellkeep";
  view.show?.(...address.slice(2));
  redraw();
}

function drawTop() {
  const link = (page, ...text) => h("a", { href: `#/${page}`, "aria-current": address[0] === page && "page" }, text);
  const waiting = outbox.count() > 0 && ` ${counted(outbox.count(), "thing")} to send.`;
  return h("header.top",
    h("a.skip", { href: "#main", onclick: (event) => (event.preventDefault(), document.getElementById("main").focus()) }, "Skip to the content"),
    h("a.brand", { href: "#/" }, h("img", { src: "inspector/icon.svg", alt: "" }), "cellkeep"),
    app.inbox && [link("inbox", "Inbox", app.inbox.drawCount()), link("failures", "Failures"), link("usage", "Usage")],
    app.hasTour && app.inbox && link("tour", "Tour"),
    h("span", { id: "connection", role: "status" }, isOffline() && ["Reconnecting…", waiting]),
    app.needsToken && button("Sign out", signOut, { small: true, local: true }),
    button("Theme", switchTheme, { small: true, local: true }),
  );
}

function draw() {
  const id = address[0] === "s" ? address[1] : null;
  root.dataset.page = view?.isHome ? "home" : app.list ? "view" : "alone";
  render(root, drawTop(), app.list?.draw(id), h("main", { id: "main", tabindex: -1 }, view?.draw()), h(".notices", { role: "alert" }, drawNotices()));
  keepFocus();
  restorePlace();
  holdMovedButtons();
}

document.documentElement.dataset.theme = localStorage.theme ?? "";
addEventListener("unhandledrejection", ({ reason }) => notify(reason));
try {
  const health = await (await fetch("healthz")).json(); // With trouble, it comes as a 503.
  const wanted = readAddress()[0] === "s" && readAddress()[1];
  Object.assign(app, { hasTour: health.demo, needsToken: health.needs_token }, await signIn(client, health.needs_token, wanted));
  if (app.can("admin")) Object.assign(app, { list: listView(app), inbox: inboxView(app) });
  startMarkdown(client, app.ownSession);
  outbox.start(client);
  onRedraw(draw);
  addEventListener("hashchange", route);
  route();
} catch (error) {
  render(root, h("main", empty(h("span.error", inWords(error)), " ", button("Try again", () => location.reload(), { local: true }))));
}
