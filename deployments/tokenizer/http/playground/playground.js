"use strict";
// Model output reaches the page only through textContent, never as markup.

const byId = (id) => document.getElementById(id);
const form = byId("request");
const turns = [];
let running = null;
let lastSeed = null;

function element(tag, className, text) {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

function headers() {
  const key = byId("key").value.trim();
  return { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
}

const isChat = () => form.elements.mode.value === "chat";
const newSeed = () => Math.floor(Math.random() * 2 ** 31);

function readRequest(seed) {
  const request = { seed };
  const text = byId("prompt").value;
  const system = byId("system").value;
  if (isChat()) {
    const opening = system ? [{ role: "system", content: system }] : [];
    request.messages = [...opening, ...turns, { role: "user", content: text }];
  } else {
    request.prompt = text;
  }
  for (const input of form.querySelectorAll("input[type=number]:enabled")) {
    if (input.value !== "") request[input.name] = Number(input.value);
  }
  if (request.num_beams > 1) request.n = request.num_beams;
  request.on_block = form.elements.on_block.value;
  request.blocked_phrases = byId("phrases").value.split("\n").filter((line) => line.trim());
  return request;
}

async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const frames = (unread + chunk.value).split("\n\n");
    unread = frames.pop();
    for (const frame of frames) {
      const data = frame.slice("data: ".length);
      if (data === "[DONE]") return;
      yield JSON.parse(data);
    }
  }
  throw new Error("The connection ended before the reply did.");
}

const percent = (logprob) => `${(100 * Math.exp(logprob)).toFixed(1)}%`;

function showTokens(output, event) {
  for (const token of event.tokens) {
    const span = element("span", token.intervened ? "token intervened" : "token", token.text);
    span.style.setProperty("--surprise", 1 - Math.exp(token.logprob));
    span.title = [
      `${percent(token.logprob)}, token ${token.id}`,
      ...(token.intervened ? ["The model's first choice here was blocked."] : []),
      ...token.alternatives.map((other) => `${percent(other.logprob)} ${JSON.stringify(other.text)}`),
    ].join("\n");
    output.append(span);
  }
  // What is left is a character that the last token did not finish.
  output.append(event.delta.slice(event.tokens.map((token) => token.text).join("").length));
}

function showReply(card, reply) {
  card.querySelector(".summary").textContent = [
    `${reply.choices[0].token_ids.length} tokens`,
    `ended by ${reply.choices[0].finish_reason}`,
    `interventions: ${reply.blocklist.interventions}`,
    `seed ${reply.seed}`,
  ].join(" · ");
  for (const beam of reply.choices.filter((choice) => "score" in choice)) {
    const item = element("li", "", "");
    item.append(element("span", "score", `${beam.score.toFixed(3)} `), beam.text);
    card.querySelector(".beams").append(item);
  }
}

async function runOne(title, request, signal) {
  const card = byId("run-template").content.firstElementChild.cloneNode(true);
  const output = card.querySelector(".output");
  card.querySelector("h2").textContent = title;
  output.setAttribute("aria-label", title);
  output.append(element("span", "echo", request.prompt ?? ""));
  byId("runs").append(card);
  try {
    const body = JSON.stringify({ ...request, stream: true, logprobs: 3 });
    const response = await fetch("generate", { method: "POST", headers: headers(), body, signal });
    if (response.status === 401) askForKey();
    if (!response.ok) {
      const reply = await response.json().catch(() => null);
      throw new Error(reply?.error?.message ?? `The server answered ${response.status}.`);
    }
    for await (const event of eventsOf(response)) {
      if (event.error) throw new Error(event.error.message);
      if (event.index === 0) showTokens(output, event);
      if (event.choices) {
        showReply(card, event);
        return event;
      }
    }
  } catch (error) {
    card.querySelector(".error").textContent = signal.aborted ? "Stopped." : error.message;
  }
  return null;
}

async function run(event) {
  event.preventDefault();
  running?.abort();
  const own = (running = new AbortController());
  const request = readRequest((lastSeed = newSeed()));
  const compares = byId("compare").checked && request.blocked_phrases.length > 0;
  byId("runs").replaceChildren();
  byId("stop").disabled = false;
  const runs = [runOne(compares ? "With your blocks" : "Output", request, own.signal)];
  if (compares) runs.push(runOne("Without them", { ...request, blocked_phrases: [] }, own.signal));
  byId("runs").scrollIntoView({ block: "nearest" });
  const [reply] = await Promise.all(runs);
  if (running !== own) return;
  byId("stop").disabled = true;
  if (reply && request.messages) {
    turns.push(request.messages.at(-1), { role: "assistant", content: reply.text });
    byId("prompt").value = "";
    showControls();
  }
}

async function copyAsCurl() {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const request = readRequest(lastSeed ?? newSeed());
  // Just after a turn the box is empty, and that turn is the request to copy.
  if (request.messages && turns.length && !byId("prompt").value) request.messages.splice(-2);
  const key = byId("key-label").hidden ? "" : ' -H "Authorization: Bearer $BRIDLE_API_KEY"';
  const url = quoted(new URL("generate", location.href).href);
  const command = `curl ${url} -H 'Content-Type: application/json'${key} -d ${quoted(JSON.stringify(request))}`;
  Object.assign(byId("curl"), { textContent: command, hidden: false });
  try {
    await navigator.clipboard.writeText(command);
    byId("notice").textContent = "Copied.";
  } catch {
    // Browsers give a page the clipboard only over HTTPS or on localhost.
    getSelection().selectAllChildren(byId("curl"));
    byId("notice").textContent = "The command is selected; copy it from here.";
  }
}

function askForKey() {
  byId("key-label").hidden = false;
  byId("key").focus();
}

function showControls() {
  byId("chat").hidden = !isChat();
  byId("prompt-name").textContent = isChat() ? "Your message" : "Prompt";
  byId("history").replaceChildren(...turns.map((turn) => element("li", "", `${turn.role}: ${turn.content}`)));
  for (const input of form.querySelectorAll("[data-draws]")) input.disabled = form.elements.num_beams.value > 1;
}

async function describeServer() {
  const response = await fetch("info", { headers: headers() });
  if (response.status === 401) {
    byId("about").textContent = byId("key").value ? "That API key is wrong." : "This server needs an API key.";
    if (byId("key-label").hidden) askForKey();
    return;
  }
  const info = await response.json();
  const list = info.blocklist ? ` · operator's list: ${info.blocklist.phrases} phrases, ${info.blocklist.token_ids} ids` : "";
  byId("about").textContent = `${info.model} · context ${info.context_length}${list}`;
  byId("chat-mode").disabled = !info.chat;
  form.elements.max_tokens.value = Math.min(form.elements.max_tokens.value, info.limits.max_tokens) || "";
}

form.addEventListener("submit", run);
form.addEventListener("input", showControls);
byId("key").addEventListener("change", describeServer);
byId("copy").addEventListener("click", copyAsCurl);
byId("stop").addEventListener("click", () => running?.abort());
byId("new-chat").addEventListener("click", () => {
  turns.length = 0;
  showControls();
});
document.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    form.requestSubmit();
  }
  if (event.key === "Escape") running?.abort();
});
showControls();
describeServer();
