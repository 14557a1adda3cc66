// A session's own tables, a box for queries, its methods, and its open connections.
import { button } from "./actions.js";
import { h } from "./dom.js";
import { drawMethodForm } from "./forms.js";
import { loader } from "./loading.js";
import { loaded, needsAdmin, pager, quiet, sessionHref, table } from "./parts.js";
import { field, fold, kept, scroller } from "./place.js";
import { counted } from "./words.js";

const quoted = (name) => `"${name.replaceAll('"', '""')}"`;

export function cellTab(context) {
  const { app, session, facts, methods, name } = context;
  let chosen;
  let presses = 0;

  const cell = loader(() => session.call("_cell"));
  const rows = loader(async () => {
    const of = chosen ?? (await session.call("_cell")).tables[0]?.name;
    return of ? { of, ...(await session.call("_query", { sql: `SELECT * FROM ${quoted(of)}`, first: kept.get(name(`rows of ${of}`), 0) })) } : {};
  }, () => [chosen, kept.get(name(`rows of ${chosen ?? rows.data?.of}`))]);
  const answer = loader(() => session.call("_query", kept.get(name("last query"))), () => [kept.get(name("last query")), presses]);
  if (app.can("admin") && kept.get(name("last query"))) answer.refresh();

  function runQuery() {
    const sql = kept.get(name("query"), "");
    if (!sql.trim()) throw new Error("Type a query first, such as SELECT 1.");
    kept.set(name("last query"), { sql, first: 0 });
    presses++;
    answer.refresh();
  }

  function drawRows(title, page, turnTo) {
    const cells = page.rows.map((row) => row.map(([kind, text]) => h("span.value", { "data-kind": kind }, text)));
    return [
      page.columns.length > 0 && table(title, page.columns, cells, { wide: true }),
      pager(page, cells.length, title, turnTo) ?? h("p.quiet", counted(cells.length, "row")),
    ];
  }

  function drawTables({ tables }) {
    if (!tables.length) return h("p.quiet", "It has no tables yet. The first method that writes makes them.");
    const current = chosen ?? tables[0].name;
    const turnTo = (first) => (kept.set(name(`rows of ${current}`), first), rows.refresh());
    const links = tables.map((each) => h("a", { href: sessionHref(session.id, "cell", each.name), "aria-current": each.name === current && "page" }, each.name));
    return [
      h("nav.tabs", { "aria-label": "Tables" }, links),
      loaded(rows, (page) => page.of === current && drawRows(`Rows of ${current}`, page, turnTo)),
      h(".quiet", fold(name("definition"), "Definition", () => h("pre", tables.find((each) => each.name === current)?.sql))),
    ];
  }

  function drawQuery() {
    const turnTo = (first) => (kept.set(name("last query"), { ...kept.get(name("last query")), first }), answer.refresh());
    const onkeydown = (event) => void (event.key === "Enter" && (event.ctrlKey || event.metaKey) && event.target.nextSibling.firstChild.click());
    // Run stays usable in an outage, when it replaces the rows with the error.
    return h(".query",
      field("textarea", name("query"), { "aria-label": "Query", placeholder: "SELECT …", spellcheck: "false", onkeydown }),
      h(".row", button("Run", runQuery, { primary: true, local: true }), quiet("It only reads. Ctrl+Enter runs it too.")),
      kept.get(name("last query")) && loaded(answer, (page) => drawRows("The query's rows", page, turnTo)),
    );
  }

  function drawMethods(every) {
    const own = every.filter((method) => [null, undefined, method.cell].includes(facts.data?.cell));
    if (!own.length) return h("p.quiet", app.can("admin") ? "This app has no methods for this session." : "Your token cannot call any method.");
    return own.map((method) => fold(name(method.name), h("code", method.name), () => drawMethodForm(context, method)));
  }

  function drawConnections({ connections }) {
    if (!connections.length) return h("p.quiet", "No websocket is open. This page does not count as one.");
    return table("Connections", ["Id", "Caller"], connections.map(({ id, caller }) => [h("code", id), caller ?? quiet("no subject")]));
  }

  const part = (title, content) => h("section", { key: title, "data-anchor": title }, h("h2", title), content);
  let ticks = 0;
  const refresh = () => app.can("admin") && (cell.refresh(), rows.refresh());
  return {
    show: (table) => void (chosen = table),
    refresh,
    // A method that only changes rows stores no event.
    tick: () => ++ticks % 2 === 0 && (refresh(), facts.data?.cell || facts.refresh()),
    draw: () =>
      scroller(name("cell"), { role: "group", "aria-label": "Cell" },
        part("Methods", loaded(methods, drawMethods)),
        app.can("admin")
          ? [part("Tables", loaded(cell, drawTables)), part("Query", drawQuery()), part("Connections", loaded(cell, drawConnections))]
          : needsAdmin("The tables may hold other people's rows."),
      ),
  };
}
