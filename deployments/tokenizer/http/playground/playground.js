"use strict";
// Text from the model, the server or the user reaches the page only as text nodes and attributes, never as markup.

const byId = (id) => document.getElementById(id);
const form = byId("request");
const isChat = () => form.elements.mode.value === "chat";
const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

/** A fault in words for the page's user, and the control in which to mend it, if there is one. */
class Problem extends Error {
  constructor(message, control = null) {
    super(message);
    this.control = control;
  }
}

// ---- Reading the form ----

/** The lines of a box that are not blank, each with its line number. */
function linesOf(box) {
  return box.value.split("\n").map((text, at) => ({ text, number: at + 1 })).filter((line) => line.text.trim());
}

const phrasesIn = (id) => linesOf(byId(id)).map((line) => line.text);
const checkedKinds = () => [...byId("blocked_kinds").querySelectorAll(":checked")].map((box) => box.value);

function redacts() {
  const action = byId("on_block").value;
  return action === "redact" || (checkedKinds().length > 0 && action !== "stop" && action !== "report");
}

function readMessages() {
  const [system, content] = [byId("system").value, byId("messages").value];
  if (!content.trim()) throw new Problem("Type a message first.", byId("messages"));
  return [...(system.trim() ? [{ role: "system", content: system }] : []), ...chat.turns, { role: "user", content }];
}

const EXAMPLE_SCHEMA = `{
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

/** The request for /generate. `seed` is used if the Seed box is empty. */
function readRequest(seed) {
  const request = { ...(isChat() ? { messages: readMessages() } : { prompt: byId("prompt").value }), seed };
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

function withoutBlocks({ blocked_phrases, allowed_phrases, blocked_kinds, replacement, ...rest }) {
  return rest;
}

// ---- Hints for lines that would not match what their writer meant ----

const QUOTED = /^["'`“”„‘’«「](.+)["'`“”‘’»」]$/u;
const BULLET = /^(?:[-*•]|\d+[.)])\s+/u;
const REGULAR_EXPRESSION = /\\[bdsw]|\.[*+]\S|\[\w-\w|\(.*\|.*\)|^\/.+\/[a-z]*$/i;
// An item of a list is either in quotes, or runs to the next separator. The comma in 1,000 separates nothing.
const LIST_ITEM = /\s*(?:"[^"]+"|“[^”]+”|(?:\d,\d{3}\b|[^,;|\t，、；،])+)/gu;

/** The phrases that a line would hold if its quotes, commas, brackets and bullets were a list's punctuation. */
function phrasesMeant(line) {
  const items = line.trim().replace(BULLET, "").replace(/^\[(.*[,"'].*)\]$|^[[\]]$/u, "$1").match(LIST_ITEM) ?? [];
  return items.map((item) => item.trim().replace(QUOTED, "$1")).filter(Boolean);
}

function looksLikeList(line) {
  const isPunctuated = /[\p{L}\p{N}]/u.test(line) && phrasesMeant(line).join("\n") !== line.trim();
  return isPunctuated && !REGULAR_EXPRESSION.test(line.trim());
}

// The page only hints, and sends each line as it is, since "Paris, France" may well be one phrase.
function showHint(box) {
  const lines = linesOf(box);
  const list = lines.find((line) => looksLikeList(line.text));
  const pattern = lines.find((line) => REGULAR_EXPRESSION.test(line.text.trim()));
  const hint = byId(`${box.id}-hint`);
  hint.replaceChildren();
  if (list) {
    const tidy = Object.assign(element("button", "", "Rewrite as plain phrases"), { type: "button" });
    tidy.addEventListener("click", () => {
      const isJsonBracket = (text) => /^\s*[[\]]\s*$/.test(text);
      const tidied = ({ text }) => (looksLikeList(text) || isJsonBracket(text) ? phrasesMeant(text) : [text]);
      typeInto(box, lines.flatMap(tidied).join("\n"));
    });
    hint.append(`Line ${list.number} is read as one phrase, with its quotes, commas or other punctuation. `, tidy);
  } else if (pattern) {
    hint.append(
      `Line ${pattern.number} looks like a regular expression, but is read as plain text. ` +
        "For any ending, use a *, as in delv*. Regular expressions go in the server's policy file.",
    );
  }
}

// ---- Talking to the server ----

const UNREACHABLE = "The server cannot be reached. Check that “bridle serve” is running, then press Run.";
const CUT_OFF = "The connection ended before the reply did. Check that the server is running, then press Run.";

function labelOf(field) {
  return byId(field)?.labels?.[0]?.textContent.trim();
}

/** Restates one of the API's errors with the page's labels and line numbers. */
function explain(status, error) {
  if (status === 401) {
    const cause = byId("key").value.trim() ? "That API key is wrong." : "This server needs an API key.";
    return new Problem(`${cause} Enter the key that the server's operator gave you.`, byId("key"));
  }
  if (status === 413) return new Problem("The request is too large. Shorten the text or the list of phrases.");
  if (status === 429) return new Problem("The server is busy. Wait a moment, then press Run.");
  if (!error?.message) return new Problem(`The server answered with status ${status}. Check that it is running.`);
  if (error.code === "context_length_exceeded") {
    const remedy = isChat() ? "Press New chat, shorten your message" : "Shorten the prompt";
    const message = `The text and its reply do not fit the model's context. ${remedy}, or lower Max tokens.`;
    return new Problem(message, byId(error.param));
  }
  if (status !== 400) return new Problem(`The server could not reply: ${error.message}. Press Run to try again.`);
  if (!labelOf(error.param)) return new Problem(`The server refused the request: ${error.message}.`);

  // The message starts with its place in the request, as in "blocked_phrases[2]: ...".
  const [, index, cause] = error.message.match(/^(?:\w+(?:\[(\d+)\])?\S*: )?(.*)$/s);
  const control = byId(error.param);
  const line = error.param.endsWith("_phrases") && linesOf(control)[index];
  const plain = cause
    .replace(", or set truncate_prompt_tokens", "")
    .replace(/(?<![\w-])[a-z]+(?:_[a-z]+)+\b/g, (field) => labelOf(field) ?? field)
    .replace(/^(the entry|string|input)\b/, "it")
    .replace("this request's own entries", "your blocks");
  const place = labelOf(error.param) + (line ? `, line ${line.number}` : "");
  return Object.assign(new Problem(`${place}: ${plain}.`, control), { line: line?.number });
}

async function ask(path, options = {}) {
  // A header holds bytes, so a key outside ASCII is sent as UTF-8, as curl sends it.
  const key = String.fromCharCode(...new TextEncoder().encode(byId("key").value.trim()));
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { headers, ...options }).catch(() => {
    throw new Problem(UNREACHABLE);
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw explain(response.status, body?.error);
}

async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (;;) {
    const chunk = await reader.read().catch(() => ({ done: true }));
    if (chunk.done) throw new Problem(CUT_OFF);
    const lines = (unread + chunk.value).split("\n");
    unread = lines.pop();
    // The other lines are blank, or are comments that keep a waiting connection open.
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      yield JSON.parse(line.slice("data: ".length));
    }
  }
}

async function generate(request, card, signal) {
  const body = JSON.stringify({ ...request, stream: true, logprobs: 3 });
  for await (const event of eventsOf(await ask("generate", { method: "POST", body, signal }))) {
    signal.throwIfAborted();
    if (event.error) throw explain(event.error.type === "invalid_request_error" ? 400 : 500, event.error);
    if (event.index === 0) card.add(event);
    if (event.choices) return card.finish(event);
  }
  throw new Problem(CUT_OFF);
}

async function describeServer() {
  const info = await (await ask("info")).json();
  const list = info.blocklist;
  byId("about").textContent = [
    info.model,
    `context of ${count(info.context_length, "token")}`,
    ...(list?.phrases ? [`the operator blocks ${count(list.phrases, "phrase")}`] : []),
    ...(list?.token_ids ? [`the operator blocks ${count(list.token_ids, "token id")}`] : []),
  ].join(" · ");
  byId("server-problem").textContent = list?.error
    ? "The operator's blocklist failed to load, so its last good version is still in force. " +
      `The server loads it again once the file is fixed. The cause: ${list.error}`
    : "";
  byId("chat-mode").disabled = !info.chat;
  byId("chat-mode").parentElement.title = info.chat ? "" : "This model has no chat template.";
  // The page's own default must suit the server. A number that the user typed is theirs to correct.
  const length = byId("max_tokens");
  length.defaultValue = Math.min(length.defaultValue, info.limits.max_tokens);
}

// ---- Showing a reply ----

const RULE_NAMES = new Map([["request", "your list"], ["operator", "operator's list"]]);
const ENDINGS = { stop: "finished", length: "cut off at Max tokens", content_filter: "ended by a rule" };

function percent(logprob) {
  const value = 100 * Math.exp(logprob);
  return value < 0.05 ? "under 0.1%" : `${value.toFixed(1)}%`;
}

function describeToken(token) {
  if (token.id === null) return "A rule hid the model's own text here, and its probability.";
  const others = token.alternatives.filter((other) => other.id !== token.id);
  const listed = others.map((other) => `${JSON.stringify(other.text)} ${percent(other.logprob)}`).join(", ");
  return [
    `${JSON.stringify(token.text)} ${percent(token.logprob)}, token ${token.id}`,
    ...(listed ? [`Other candidates: ${listed}`] : []),
    ...(token.intervened ? ["The model's own choice here was blocked."] : []),
  ].join("\n");
}

function tokenSpan(token) {
  const span = element("span", token.intervened ? "token intervened" : "token", token.text);
  span.style.setProperty("--surprise", (1 - Math.exp(token.logprob)).toFixed(3));
  span.title = describeToken(token);
  return span;
}

/** Puts each hit's label into the span that holds its place. The last span takes those at the end of the text. */
function labelHits(spans, hits) {
  let start = 0;
  for (const span of spans) {
    const characters = [...span.textContent]; // `at` counts code points, and a string's indices do not.
    const end = span === spans.at(-1) ? Infinity : start + characters.length;
    for (const hit of hits.filter(({ at }) => start <= at && at < end).reverse()) {
      const label = element("span", "hit");
      label.dataset.label = `${RULE_NAMES.get(hit.rule) ?? hit.rule} · ${hit.action}`;
      // Going backwards keeps each earlier place inside the span's first text node.
      span.firstChild.splitText(characters.slice(0, hit.at - start).join("").length).before(label);
      const entry = hit.entry ? `, for ${JSON.stringify(hit.entry)}` : "";
      span.title = `${label.dataset.label}${entry}\n${span.title}`.trim();
    }
    start = end;
  }
}

/** One reply: its tokens, its hits and how it ended. */
class Card {
  text = "";
  #spans = [];
  #selected = null;

  constructor(title, prompt = "") {
    this.node = byId("run-template").content.firstElementChild.cloneNode(true);
    this.output = this.node.querySelector(".output");
    this.node.querySelector("h2").textContent = title;
    this.output.setAttribute("aria-label", title);
    this.output.append(element("span", "echo", prompt));
    this.output.addEventListener("click", (event) => this.#select(event.target.closest(".token")));
    this.output.addEventListener("keydown", (event) => this.#move(event));
    this.output.addEventListener("blur", () => this.#select(null));
    this.say("Writing…");
  }

  say(summary) {
    this.node.querySelector(".summary").textContent = summary;
  }

  add({ tokens, delta }) {
    // What the tokens leave over is a character that the last of them did not finish.
    const rest = delta.slice(tokens.map((token) => token.text).join("").length);
    const spans = [...tokens.map(tokenSpan), ...(rest ? [element("span", "token", rest)] : [])];
    this.text += delta;
    this.#append(spans);
  }

  finish({ choices, blocklist, usage, seed }) {
    const hitsOf = (index) => blocklist.hits.filter((hit) => hit.choice === index);
    // A rule that stops the reply has its place after the last token.
    if (hitsOf(0).some((hit) => hit.at >= [...this.text].length)) this.#append([element("span", "token", "")]);
    keepingEndInView(() => {
      labelHits(this.#spans, hitsOf(0));
      const length = choices.length > 1 ? count(choices.length, "beam") : count(usage.completion_tokens, "token");
      const ending = ENDINGS[choices[0].finish_reason] ?? choices[0].finish_reason;
      this.say([length, ending, count(hitsOf(0).length, "hit"), `seed ${seed}`].join(" · "));
      for (const [index, beam] of choices.entries()) {
        if (!("score" in beam)) continue;
        const text = element("span", "", beam.text);
        labelHits([text], hitsOf(index));
        const score = element("span", "score", `${beam.score.toFixed(3)} `);
        this.node.querySelector(".beams").append(element("li", "", score, text));
      }
    });
  }

  #append(spans) {
    this.#spans.push(...spans);
    keepingEndInView(() => this.output.append(...spans));
  }

  #select(span) {
    this.#selected?.classList.remove("selected");
    this.#selected = span;
    span?.classList.add("selected");
    this.node.querySelector(".detail").textContent = span?.title ?? "";
  }

  #move(event) {
    const spans = this.#spans.filter((span) => span.textContent || span.children.length);
    const at = spans.indexOf(this.#selected);
    const next = spans[{ ArrowRight: at + 1, ArrowLeft: at - 1, Home: 0, End: spans.length - 1 }[event.key]];
    if (!next || event.altKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    this.#select(next);
    next.scrollIntoView({ block: "nearest" });
  }
}

/** Makes a change to the page and keeps the end of the chat in view, unless the reader has scrolled back. */
function keepingEndInView(change) {
  const thread = byId("thread");
  const wasAtEnd = thread.scrollHeight - thread.scrollTop - thread.clientHeight < 40;
  change();
  if (wasAtEnd) thread.scrollTop = thread.scrollHeight;
}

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
  const request = readRequest(copied?.seed ?? newSeed());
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
  const request = copiesSent ? lastRequest : readRequest(copied?.seed ?? lastRequest?.seed ?? newSeed());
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

function typeInto(box, text) {
  box.value = text;
  box.dispatchEvent(new Event("input", { bubbles: true }));
  box.focus();
}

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
