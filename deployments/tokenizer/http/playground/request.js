// Reading the form.

import { Problem, byId, form, isChat, labelOf } from "./page.js";
import { readSchema } from "./schema.js";

/** The lines of a box that are not blank, each with its line number. */
export function linesOf(box) {
  return box.value.split("\n").map((text, at) => ({ text, number: at + 1 })).filter((line) => line.text.trim());
}

const phrasesIn = (id) => linesOf(byId(id)).map((line) => line.text);
export const checkedKinds = () => [...byId("blocked_kinds").querySelectorAll(":checked")].map((box) => box.value);

export function redacts() {
  const action = byId("on_block").value;
  if (action === "stop" || action === "report") return false;
  return action === "auto" || action === "redact" || checkedKinds().length > 0;
}

function readMessages(turns) {
  if (!turns.length) throw new Problem("Type a message first.", byId("messages"));
  const system = byId("system").value;
  return [...(system.trim() ? [{ role: "system", content: system }] : []), ...turns];
}

function readPrivateValues(box) {
  const values = new Map();
  for (const { text, number } of linesOf(box)) {
    const [, label, value] = text.trim().match(/^([^:：]+?)\s*[:：]\s*(.+)$/) ?? [];
    const message = `Private values, line ${number}: write a label, a colon and the value, as in NAME: Ana Silva.`;
    if (!value) throw Object.assign(new Problem(message, box), { line: number });
    values.set(label, [...(values.get(label) ?? []), value]);
  }
  return Object.fromEntries(values);
}

function readNumber(input) {
  if (input.validity.valid) return Number(input.value);
  const [least, most] = [input.min, input.max].map((limit) => Number(limit).toLocaleString("en"));
  const range = input.max ? `from ${least} to ${most}` : `of ${least} or more`;
  throw new Problem(`${labelOf(input.id)}: enter a ${input.step === "any" ? "" : "whole "}number ${range}.`, input);
}

/** The request for /generate. `seed` is used if the Seed box is empty, and `turns` is the chat to answer. */
export function readRequest(seed, turns) {
  const request = { ...(isChat() ? { messages: readMessages(turns) } : { prompt: byId("prompt").value }), seed };
  for (const input of form.querySelectorAll("input[type=number]:enabled")) {
    if (input.value !== "" || input.validity.badInput) request[input.id] = readNumber(input);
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
  if (byId("private_values").value.trim()) request.private_values = readPrivateValues(byId("private_values"));
  request.on_block = byId("on_block").value;
  if (redacts()) request.replacement = byId("replacement").value;
  if (byId("response_format").value.trim()) {
    request.response_format = { type: "json_schema", json_schema: { name: "reply", schema: readSchema() } };
  }
  return request;
}

export function withoutBlocks({ blocked_phrases, allowed_phrases, blocked_kinds, private_values, replacement, ...rest }) {
  return rest;
}
