// Keeps the page through a reload or a visit elsewhere. Lists and chats may be private, so they last only as long as
// the tab does. The API key is never stored.

import { Card } from "./card.js";
import { byId, form } from "./page.js";
import { chat, runs, showRun } from "./replies.js";

const CONTROLS = [...form.querySelectorAll("input:not(#key), textarea, select, details")];
const NOT_KEPT = "The browser cannot store all of this page, so a reload would lose some of it.";

const unsaved = new Set();

// Servers behind one proxy share the storage, and differ in their paths.
const itemName = (part) => `bridle ${location.pathname} ${part}`;

function stateName(control) {
  if (control.matches("details")) return "open";
  return control.matches("[type=checkbox], [type=radio]") ? "checked" : "value";
}

function isAtDefault(control) {
  if (control.matches("select")) return control.selectedIndex === 0;
  const defaults = { open: false, checked: control.defaultChecked, value: control.defaultValue };
  return control[stateName(control)] === defaults[stateName(control)];
}

/** Returns whether the value was stored. Storage may be full, or switched off. */
function store(part, value) {
  try {
    sessionStorage.removeItem(itemName(part));
    sessionStorage.setItem(itemName(part), JSON.stringify(value));
    unsaved.delete(part);
  } catch {
    unsaved.add(part);
  }
  byId("storage-problem").textContent = unsaved.size ? NOT_KEPT : "";
  return !unsaved.has(part);
}

// A control that the user has left alone is not stored, so that it follows the server's limits.
export function saveControls() {
  const changed = CONTROLS.filter((control) => !isAtDefault(control));
  store("controls", Object.fromEntries(changed.map((control) => [control.id, control[stateName(control)]])));
}

export function saveReplies() {
  const replies = (recordOf) => ({
    history: chat.history.map((entry) => (entry instanceof Card ? recordOf(entry) : entry)),
    isAnswered: chat.isAnswered,
    runs: Object.entries(runs).map(([mode, cards]) => [mode, cards.map(recordOf)]),
  });
  if (!store("replies", replies((card) => card.record))) store("replies", replies((card) => card.shortRecord));
}

function restoreControls(saved) {
  for (const control of CONTROLS.filter(({ id }) => id in saved)) {
    control[stateName(control)] = saved[control.id];
    if (control.selectedIndex === -1) control.selectedIndex = 0;
  }
}

function restoreReplies(saved) {
  // Every card is made before any is shown, so that a bad record leaves no half of a chat.
  const history = saved.history.map((entry) => (typeof entry === "string" ? entry : new Card(entry)));
  const latest = saved.runs.map(([mode, records]) => [mode, records.map((record) => new Card(record))]);
  for (const [mode, cards] of latest) showRun(mode, cards);
  for (const entry of history) chat.add(entry);
  chat.isAnswered = saved.isAnswered;
}

export function restore() {
  for (const [part, apply] of Object.entries({ controls: restoreControls, replies: restoreReplies })) {
    try {
      const saved = JSON.parse(sessionStorage.getItem(itemName(part)));
      if (saved) apply(saved);
    } catch {
      // Storage is switched off, or another version of the page wrote this part. It starts afresh.
    }
  }
}
