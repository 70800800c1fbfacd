import { Card } from "./card.js";
import { showHint } from "./hints.js";
import { Problem, byId, element, form, isChat, keepingEndInView, typeInto } from "./page.js";
import { EXAMPLE_SCHEMA, readRequest, redacts, withoutBlocks } from "./request.js";
import { describeServer, generate } from "./server.js";

// ---- The chat ----

const STILL_WAITING = "Wait for the reply, or press Stop, before you send the next message.";

const chat = {
  turns: [],
  lastReply: null, // the card that moves into the history when the next message is sent
  waiting: null, // the message whose reply has not ended yet

  send(message) {
    if (this.lastReply) byId("history").append(element("li", "assistant", this.lastReply.node));
    byId("history").append(element("li", "user", message.content));
    byId("messages").value = "";
    this.lastReply = null;
    this.waiting = message;
  },

  keep(card) {
    this.turns.push(this.waiting, { role: "assistant", content: card.text });
    this.lastReply = card;
    this.waiting = null;
    if (byId("problem").textContent === STILL_WAITING) clearProblem();
  },

  /** Returns a message that got no reply to the box, above whatever has been typed since. */
  takeBack() {
    byId("history").lastChild.remove();
    byId("messages").value = [this.waiting.content, byId("messages").value].filter(Boolean).join("\n");
    this.waiting = null;
  },

  clear() {
    Object.assign(this, { turns: [], lastReply: null, waiting: null });
    byId("history").replaceChildren();
    byId("chat-runs").replaceChildren();
  },
};

// ---- Running ----

let running = null; // the AbortController of the run in progress
let lastRequest = null;
let copied = null; // the request that is on show as a curl command, until a run has used its seed

const newSeed = () => Math.floor(Math.random() * 2 ** 31);

function stop() {
  running?.abort();
  running = null;
  byId("stop").disabled = true;
}

/** Fills a card, and resolves to whether its reply came whole. `onStop` runs inside `stop`, before any new run. */
async function fill(card, request, signal, onStop = () => {}) {
  const stopped = () => {
    card.say("Stopped.");
    onStop();
  };
  signal.addEventListener("abort", stopped);
  try {
    await generate(request, card, signal);
    return true;
  } catch (error) {
    if (signal.aborted) return false;
    card.say("Failed.");
    throw error;
  } finally {
    signal.removeEventListener("abort", stopped);
  }
}

async function run() {
  // An empty box sends nothing, and so interrupts nothing.
  if (isChat() && !byId("messages").value.trim()) return byId("messages").focus();
  if (chat.waiting) throw new Problem(STILL_WAITING);
  const request = readRequest(copied?.seed ?? newSeed(), chat.turns);
  if (JSON.stringify(request) !== JSON.stringify(copied)) withdrawCommand();
  copied = null;
  lastRequest = request;
  stop();
  const { signal } = (running = new AbortController());
  byId("stop").disabled = false;

  const compares = byId("compare").checked && Boolean(request.blocked_phrases || request.blocked_kinds);
  const card = new Card(compares ? "With your blocks" : "Reply", request.prompt);
  const comparison = compares ? new Card("Without them", request.prompt) : null;
  const runs = byId(request.messages ? "chat-runs" : "prompt-runs");
  if (request.messages) chat.send(request.messages.at(-1));
  runs.replaceChildren(card.node, ...(comparison ? [comparison.node] : []));
  runs.scrollIntoView({ block: "start" });

  // A chat keeps its turn as soon as the reply ends, without waiting for the comparison.
  const keepPart = () => request.messages && (card.text ? chat.keep(card) : chat.takeBack());
  const reply = fill(card, request, signal, keepPart).then(
    (isWhole) => isWhole && request.messages && chat.keep(card),
    (error) => {
      stop();
      if (request.messages) chat.takeBack();
      if (!card.text) runs.replaceChildren();
      showProblem(error);
    },
  );
  const compared = comparison && fill(comparison, withoutBlocks(request), signal);
  const [, outcome] = await Promise.allSettled([reply, compared]);
  if (signal.aborted) return;
  stop();
  if (outcome.reason) comparison.say(outcome.reason.message);
  // The operator's list may have changed or broken since the page loaded. This reply is good either way.
  await describeServer().catch(() => {});
}

async function copyAsCurl() {
  if (!form.reportValidity()) return;
  // Just after a message is sent the box is empty, and that message is the request to copy.
  const copiesSent = isChat() && lastRequest?.messages && !byId("messages").value.trim();
  const request = copiesSent ? lastRequest : readRequest(copied?.seed ?? lastRequest?.seed ?? newSeed(), chat.turns);
  copied = copiesSent ? null : request;
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const key = byId("key-field").hidden ? "" : ' -H "Authorization: Bearer $BRIDLE_API_KEY"';
  const url = quoted(new URL("generate", location.href).href);
  const command = `curl ${url} -H 'Content-Type: application/json'${key} -d ${quoted(JSON.stringify(request))}`;
  keepingEndInView(() => Object.assign(byId("curl"), { textContent: command, hidden: false }));
  try {
    await navigator.clipboard.writeText(command);
    byId("notice").textContent = "Copied.";
  } catch {
    // Browsers give a page the clipboard only over HTTPS or on localhost.
    getSelection().selectAllChildren(byId("curl"));
    byId("notice").textContent = "The command is selected; copy it from here.";
  }
}

function withdrawCommand() {
  copied = null;
  byId("curl").hidden = true;
  byId("notice").textContent = "";
}

// ---- The controls ----

function reveal(control) {
  if (control.id === "key") byId("key-field").hidden = false;
  control.closest("details")?.setAttribute("open", "");
}

function showProblem({ message, control, line }) {
  keepingEndInView(() => (byId("problem").textContent = message));
  if (!control) return;
  reveal(control);
  control.setAttribute("aria-invalid", "true");
  control.focus();
  if (line) {
    const lines = control.value.split("\n").slice(0, line);
    const end = lines.join("\n").length;
    control.setSelectionRange(end - lines.at(-1).length, end);
  }
}

function clearProblem() {
  byId("problem").textContent = "";
  form.querySelector("[aria-invalid]")?.removeAttribute("aria-invalid");
}

function attempt(action) {
  clearProblem();
  action().catch(showProblem);
}

function showControls() {
  for (const part of form.querySelectorAll("[data-mode]")) part.hidden = part.dataset.mode !== form.elements.mode.value;
  for (const input of form.querySelectorAll("[data-draws]")) input.disabled = byId("num_beams").value > 1;
  byId("action-help").textContent = byId("on_block").selectedOptions[0].dataset.help;
  byId("replacement-field").hidden = !redacts();
  byId("kinds-help").hidden = !redacts() || byId("on_block").value === "redact";
  // The section may be closed, so its title says when a schema is in force.
  const hasSchema = Boolean(byId("response_format").value.trim());
  byId("schema-state").textContent = hasSchema ? ": on" : "";
  byId("schema-example").hidden = hasSchema;
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  attempt(run);
});
form.addEventListener("input", ({ target }) => {
  if (target.name === "mode") stop();
  if (target.name === "mode" || target.hasAttribute("aria-invalid")) clearProblem();
  if (target.id.endsWith("_phrases")) showHint(target);
  withdrawCommand();
  showControls();
});
// The browser can point at an invalid number only if its section is open.
form.addEventListener("invalid", (event) => reveal(event.target), true);
byId("key").addEventListener("change", () => attempt(describeServer));
byId("copy").addEventListener("click", () => attempt(copyAsCurl));
byId("schema-example").addEventListener("click", () => typeInto(byId("response_format"), EXAMPLE_SCHEMA));
byId("stop").addEventListener("click", stop);
byId("new-chat").addEventListener("click", () => {
  const draft = byId("messages").value;
  stop();
  chat.clear();
  lastRequest = null;
  withdrawCommand();
  clearProblem();
  // Stopping returns an unanswered message to the box, and that message belongs to the old chat.
  byId("messages").value = draft;
  byId("messages").focus();
});
document.addEventListener("keydown", (event) => {
  if (event.isComposing) return;
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    form.requestSubmit();
  }
  if (event.key === "Escape") stop();
});
showControls();
attempt(describeServer);
