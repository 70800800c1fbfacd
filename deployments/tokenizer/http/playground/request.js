// Reading the form.

import { Problem, byId, form, isChat } from "./page.js";

/** The lines of a box that are not blank, each with its line number. */
export function linesOf(box) {
  return box.value.split("\n").map((text, at) => ({ text, number: at + 1 })).filter((line) => line.text.trim());
}

const phrasesIn = (id) => linesOf(byId(id)).map((line) => line.text);
const checkedKinds = () => [...byId("blocked_kinds").querySelectorAll(":checked")].map((box) => box.value);

export function redacts() {
  const action = byId("on_block").value;
  return action === "redact" || (checkedKinds().length > 0 && action !== "stop" && action !== "report");
}

function readMessages(turns) {
  const [system, content] = [byId("system").value, byId("messages").value];
  if (!content.trim()) throw new Problem("Type a message first.", byId("messages"));
  return [...(system.trim() ? [{ role: "system", content: system }] : []), ...turns, { role: "user", content }];
}

export const EXAMPLE_SCHEMA = `{
  "type": "object",
  "properties": {
    "mountain": {"type": "string"},
    "country": {"type": "string"}
  },
  "required": ["mountain", "country"],
  "additionalProperties": false
}`;

function readSchema() {
  const box = byId("response_format");
  let schema;
  try {
    schema = JSON.parse(box.value);
  } catch (error) {
    throw new Problem(`JSON schema: it is not valid JSON. ${error.message}.`, box);
  }
  if (schema === null || typeof schema !== "object" || Array.isArray(schema)) {
    throw new Problem('JSON schema: it must be an object, such as {"type": "string"}.', box);
  }
  return { type: "json_schema", json_schema: { name: "reply", schema } };
}

/** The request for /generate. `seed` is used if the Seed box is empty, and `turns` is the chat so far. */
export function readRequest(seed, turns) {
  const request = { ...(isChat() ? { messages: readMessages(turns) } : { prompt: byId("prompt").value }), seed };
  for (const input of form.querySelectorAll("input[type=number]:enabled")) {
    if (input.value !== "") request[input.id] = Number(input.value);
  }
  if (request.num_beams > 1) request.n = request.num_beams;
  const lists = {
    blocked_phrases: phrasesIn("blocked_phrases"),
    allowed_phrases: phrasesIn("allowed_phrases"),
    blocked_kinds: checkedKinds(),
  };
  for (const [name, list] of Object.entries(lists)) {
    if (list.length) request[name] = list;
  }
  request.match = "forms";
  request.on_block = byId("on_block").value;
  if (redacts()) request.replacement = byId("replacement").value;
  if (byId("response_format").value.trim()) request.response_format = readSchema();
  return request;
}

export function withoutBlocks({ blocked_phrases, allowed_phrases, blocked_kinds, replacement, ...rest }) {
  return rest;
}
