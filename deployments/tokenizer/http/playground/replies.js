// The replies on the page: each mode's latest run, and the chat that led up to it.

import { Card } from "./card.js";
import { byId, element } from "./page.js";

export const runs = { prompt: [], chat: [] };

/** Returns the element that holds the cards. */
export function showRun(mode, cards) {
  runs[mode] = cards;
  byId(`${mode}-runs`).replaceChildren(...cards.map((card) => card.node));
  return byId(`${mode}-runs`);
}

/** A blank reply is left out. The messages around it become one, since many templates need the roles to alternate. */
function turnsOf(entries) {
  const turns = [];
  for (const entry of entries) {
    const turn = entry instanceof Card ? { role: "assistant", content: entry.text } : { role: "user", content: entry };
    if (!turn.content?.trim()) continue;
    if (turns.at(-1)?.role === turn.role) turns.at(-1).content += `\n\n${turn.content}`;
    else turns.push(turn);
  }
  return turns;
}

export const chat = {
  history: [], // the user's messages as strings, and the cards of the replies before the latest run
  isWaiting: false, // the reply to the last message has not ended
  isAnswered: false, // the latest run's first card is the reply to the last message

  turnsWith(message) {
    return turnsOf([...this.history, ...(this.isAnswered ? [runs.chat[0]] : []), message]);
  },

  turnsToLastMessage() {
    return turnsOf(this.history.slice(0, this.history.findLastIndex((entry) => typeof entry === "string") + 1));
  },

  add(entry) {
    this.history.push(entry);
    const [role, content] = entry instanceof Card ? ["assistant", entry.node] : ["user", entry];
    byId("history").append(element("li", role, content));
  },

  send(message) {
    if (this.isAnswered) this.add(runs.chat[0]);
    this.add(message);
    byId("messages").value = "";
    Object.assign(this, { isWaiting: true, isAnswered: false });
  },

  keep() {
    Object.assign(this, { isWaiting: false, isAnswered: true });
  },

  /** Returns a message that got no reply to the box, above whatever has been typed since. */
  takeBack() {
    byId("history").lastChild.remove();
    byId("messages").value = [this.history.pop(), byId("messages").value].filter(Boolean).join("\n");
    this.isWaiting = false;
  },

  clear() {
    Object.assign(this, { history: [], isWaiting: false, isAnswered: false });
    byId("history").replaceChildren();
    showRun("chat", []);
  },
};
