// Talking to the server.

import { Problem, byId, count, isChat, labelOf } from "./page.js";
import { linesOf } from "./request.js";

const UNREACHABLE = "The server cannot be reached. Check that “bridle serve” is running, then press Run.";
const CUT_OFF = "The connection ended before the reply did. Check that the server is running, then press Run.";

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
  // After Back, the browser would answer from its cache, with what was fetched under a key that is now gone.
  const response = await fetch(path, { headers, cache: "no-store", ...options }).catch(() => {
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

export async function generate(request, card, signal) {
  const body = JSON.stringify({ ...request, stream: true, logprobs: 3 });
  for await (const event of eventsOf(await ask("generate", { method: "POST", body, signal }))) {
    signal.throwIfAborted();
    if (event.error) throw explain(event.error.type === "invalid_request_error" ? 400 : 500, event.error);
    if (event.index === 0) card.add(event, request);
    if (event.choices) return card.finish(event, request);
  }
  throw new Problem(CUT_OFF);
}

export async function describeServer() {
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
  if (!info.chat && isChat()) byId("prompt-mode").click();
  byId("chat-mode").disabled = !info.chat;
  byId("chat-mode").parentElement.title = info.chat ? "" : "This model has no chat template.";
  // The page's own default must suit the server. A number that the user typed is theirs to correct.
  const length = byId("max_tokens");
  length.defaultValue = Math.min(length.defaultValue, info.limits.max_tokens);
}
