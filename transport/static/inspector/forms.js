// A form for a cell's method, made from the JSON Schema of its arguments.
import { button } from "./actions.js";
import { h, redraw } from "./dom.js";
import { json, quiet } from "./parts.js";
import { field, kept, options } from "./place.js";
import { inWords, parseTyped } from "./words.js";

const outcomes = new Map();

export function drawMethodForm({ session, name }, method) {
  const key = name(method.name);
  const fields = Object.entries(method.schema.properties ?? {}).map(([argument, schema]) => ({
    argument,
    place: `${key} ${argument}`,
    isRequired: method.schema.required?.includes(argument) ?? false,
    schema: { ...simplest(schema, method.schema), ...schema },
  }));

  async function call() {
    try {
      const given = fields.map((each) => [each.argument, valueOf(each, kept.get(each.place, ""))]);
      outcomes.set(key, { isCalling: true });
      redraw();
      outcomes.set(key, { result: await session.invoke(method.name, Object.fromEntries(given)) });
    } catch (error) {
      // After an outage, only the client's own words say that the call may have happened.
      outcomes.set(key, { trouble: error.request_id ? error.message : inWords(error) });
    }
  }
  function onkeydown(event) {
    if (event.key === "Enter" && event.target.matches("input") && !event.repeat) event.currentTarget.querySelector("button").click();
  }
  const outcome = outcomes.get(key) ?? {};
  return h(".method", { role: "group", "aria-label": method.name, onkeydown },
    method.about && h("p.plain", method.about),
    fields.map(drawField),
    h(".row", button("Call", call, { about: key, primary: true, weighty: true }), outcome.isCalling && quiet("Calling…")),
    h("div", { role: "status" }, outcome.trouble && h(".error", outcome.trouble), "result" in outcome && ["It returned:", json(outcome.result)]),
  );
}

/** It looks through a reference, and through "or null". */
function simplest(schema, whole) {
  const choices = schema.anyOf?.filter(({ type }) => type !== "null");
  if (choices?.length === 1) return simplest(choices[0], whole);
  return schema.$ref ? (whole.$defs?.[schema.$ref.split("/").at(-1)] ?? {}) : schema;
}

const choicesOf = ({ type, enum: listed }) => listed ?? (type === "boolean" ? [true, false] : null);
const isScalar = ({ type }) => ["string", "integer", "number"].includes(type);

function drawField({ argument, place, isRequired, schema }) {
  const kind = schema.format ?? schema.contentEncoding ?? (isScalar(schema) ? schema.type : "JSON");
  const choices = choicesOf(schema);
  const usual = "default" in schema && `${JSON.stringify(schema.default)} if empty`;
  const hint = [!choices && kind, !isRequired && (usual || "optional"), schema.description].filter(Boolean).join(", ");
  const control = choices
    ? field("select", place, {}, options([["", ""], ...choices.map((choice) => [JSON.stringify(choice)])]))
    : field(isScalar(schema) ? "input" : "textarea", place, { autocomplete: "off", spellcheck: "false" });
  return h("label", { key: argument }, h("span", argument, " ", quiet(hint)), control);
}

function valueOf({ argument, isRequired, schema }, typed) {
  const text = typed.trim();
  if (schema.type === "string" && !choicesOf(schema)) return typed || isRequired ? (schema.format ? text : typed) : undefined;
  if (!text && isRequired) throw new Error(`${argument} is required.`);
  if (!text) return undefined;
  if (isScalar(schema) && !choicesOf(schema)) {
    if (/^[+-]?\d+$/.test(text)) return parseTyped(String(BigInt(text)));
    if (schema.type === "number" && /^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$/i.test(text) && Number.isFinite(Number(text))) return Number(text);
    throw new Error(`${argument} takes ${schema.type === "number" ? "a number, such as 2.5" : "a whole number"}, not “${text}”.`);
  }
  try {
    return parseTyped(text);
  } catch (error) {
    throw new Error(`${argument} takes JSON, with text in double quotes (${error.message}).`);
  }
}
