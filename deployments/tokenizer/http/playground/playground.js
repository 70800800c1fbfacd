import { Card } from "./card.js";
import { showHint } from "./hints.js";
import { Problem, byId, form, isChat, keepingEndInView, mode, typeInto } from "./page.js";
import { chat, runs, showRun } from "./replies.js";
import { checkedKinds, readRequest, redacts, withoutBlocks } from "./request.js";
import { EXAMPLE_SCHEMA } from "./schema.js";
import { describeServer, generate } from "./server.js";
import { restore, saveControls, saveReplies } from "./storage.js";

// ---- Running ----

const STILL_WAITING = "Wait for the reply, or press Stop, before you send the next message.";

let running = null; // the AbortController of the run in progress
let copied = null; // the request that was copied as a curl command, until a run has used its seed

const newSeed = () => Math.floor(Math.random() * 2 ** 31);

function stop() {
  running?.abort();
  running = null;
  if (document.activeElement === byId("stop")) byId("run").focus();
  byId("stop").disabled = true;
  endWait();
}

/** Called whenever a reply has ended, in whatever way. */
function endWait() {
  if (byId("problem").textContent === STILL_WAITING) clearProblem();
  saveControls();
  saveReplies();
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
  const message = isChat() ? byId("messages").value : null;
  // An empty box sends nothing, and so interrupts nothing.
  if (isChat() && !message.trim()) return byId("messages").focus();
  if (chat.isWaiting) throw new Problem(STILL_WAITING);
  const request = readRequest(copied?.seed ?? newSeed(), chat.turnsWith(message));
  if (JSON.stringify(request) !== JSON.stringify(copied)) withdrawCommand();
  copied = null;
  stop();
  const { signal } = (running = new AbortController());
  byId("stop").disabled = false;

  const { prompt, seed } = request;
  const hasBlocks = Boolean(request.blocked_phrases || request.blocked_kinds || request.private_values);
  const compares = byId("compare").checked && hasBlocks;
  const card = new Card({ title: compares ? "With your blocks" : "Reply", prompt, seed });
  const comparison = compares ? new Card({ title: "Without them", prompt, seed }) : null;
  if (message) chat.send(message);
  showRun(mode(), comparison ? [card, comparison] : [card]).scrollIntoView({ block: "start" });

  const keepPart = () => message && (card.text.trim() ? chat.keep() : chat.takeBack());
  const reply = fill(card, request, signal, keepPart).then(
    (isWhole) => {
      // A chat keeps its turn as soon as the reply ends, without waiting for the comparison.
      if (isWhole && message) chat.keep();
      if (isWhole) endWait();
    },
    (error) => {
      if (message) chat.takeBack();
      if (!card.text) showRun(mode(), []);
      stop();
      showProblem(error);
    },
  );
  const compared = comparison && fill(comparison, withoutBlocks(request), signal);
  const [, outcome] = await Promise.allSettled([reply, compared]);
  if (signal.aborted) return;
  if (outcome.reason) comparison.say(outcome.reason.message);
  stop();
  // The operator's list may have changed or broken since the page loaded. This reply is good either way.
  await describeServer().catch(() => {});
}

async function copyAsCurl() {
  // Just after a message is sent the box is empty, and the command asks for that message's reply again.
  const draft = byId("messages").value;
  const repeatsTurn = isChat() && !draft.trim();
  const seed = copied?.seed ?? runs[mode()][0]?.record.seed ?? newSeed();
  const request = readRequest(seed, repeatsTurn ? chat.turnsToLastMessage() : chat.turnsWith(draft));
  copied = repeatsTurn ? null : request;
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const key = byId("key-field").hidden ? "" : ' -H "Authorization: Bearer $BRIDLE_API_KEY"';
  const url = quoted(new URL("generate", location.href).href);
  const command = `curl ${url} -H 'Content-Type: application/json'${key} -d ${quoted(JSON.stringify(request))}`;
  byId("curl").textContent = command;
  keepingEndInView(() => (byId("command").hidden = false));
  try {
    await navigator.clipboard.writeText(command);
    byId("notice").textContent = "Copied.";
  } catch {
    // Browsers give a page the clipboard only over HTTPS or on localhost.
    getSelection().selectAllChildren(byId("curl"));
    byId("notice").textContent = "The command is selected; copy it from here.";
  }
}

function closeCommand() {
  if (byId("command").contains(document.activeElement)) byId("copy").focus();
  byId("command").hidden = true;
  byId("notice").textContent = "";
}

function withdrawCommand() {
  copied = null;
  closeCommand();
}

// ---- Problems ----

let attempts = 0;

/** Shows the message below the control that it is about, or else above the buttons. */
function showProblem({ message, control, line }) {
  clearProblem();
  if (control) (control.closest("label") ?? control).after(byId("problem"));
  keepingEndInView(() => (byId("problem").textContent = message));
  if (!control) return;
  if (control.id === "key") byId("key-field").hidden = false;
  control.closest("details")?.setAttribute("open", "");
  control.setAttribute("aria-invalid", "true");
  control.setAttribute("aria-errormessage", "problem");
  control.focus();
  byId("problem").scrollIntoView({ block: "nearest" });
  if (line) {
    const lines = control.value.split("\n").slice(0, line);
    const end = lines.join("\n").length;
    control.setSelectionRange(end - lines.at(-1).length, end);
  }
}

function clearProblem() {
  byId("problem").textContent = "";
  byId("actions").prepend(byId("problem"));
  const control = form.querySelector("[aria-invalid]");
  for (const name of ["aria-invalid", "aria-errormessage"]) control?.removeAttribute(name);
}

/** A slow action's failure is not shown once the user has begun another. */
function attempt(action) {
  const number = ++attempts;
  clearProblem();
  action().catch((error) => number === attempts && showProblem(error));
}

// ---- The controls ----

function showControls() {
  for (const part of form.querySelectorAll("[data-mode]")) part.hidden = part.dataset.mode !== mode();
  for (const input of form.querySelectorAll("[data-draws]")) input.disabled = byId("num_beams").value > 1;
  byId("action-help").textContent = byId("on_block").selectedOptions[0].dataset.help;
  byId("replacement-field").hidden = !redacts();
  byId("kinds-help").hidden = !checkedKinds().length;
  // The section may be closed, so its title says when a schema is in force.
  const hasSchema = Boolean(byId("response_format").value.trim());
  byId("schema-state").textContent = hasSchema ? ": on" : "";
  byId("schema-example").hidden = hasSchema;
}

// Enter in a setting sends nothing. Only the Run button and Ctrl+Enter do.
form.addEventListener("submit", (event) => event.preventDefault());
form.addEventListener("input", ({ target }) => {
  if (target.name === "mode") stop();
  if (target.name === "mode" || target.hasAttribute("aria-invalid")) clearProblem();
  showHint(target);
  withdrawCommand();
  showControls();
  saveControls();
});
byId("run").addEventListener("click", () => attempt(run));
byId("key").addEventListener("change", () => attempt(describeServer));
byId("copy").addEventListener("click", () => attempt(copyAsCurl));
byId("close-command").addEventListener("click", closeCommand);
byId("schema-example").addEventListener("click", () => typeInto(byId("response_format"), EXAMPLE_SCHEMA));
byId("stop").addEventListener("click", stop);
byId("new-chat").addEventListener("click", () => {
  const draft = byId("messages").value;
  stop();
  chat.clear();
  withdrawCommand();
  clearProblem();
  // Stopping returns an unanswered message to the box, and that message belongs to the old chat.
  byId("messages").value = draft;
  byId("messages").focus();
  saveControls();
  saveReplies();
});
document.addEventListener("keydown", (event) => {
  if (event.isComposing) return;
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    attempt(run);
  }
  if (event.key === "Escape") (running ? stop : closeCommand)();
});
// The browser may keep the whole page for its Back button, and the key must not be in it.
addEventListener("pagehide", () => {
  byId("key").value = "";
  stop();
});
addEventListener("pageshow", ({ persisted }) => persisted && attempt(describeServer));

restore();
for (const box of form.querySelectorAll("textarea")) showHint(box);
showControls();
byId("thread").scrollTop = byId("thread").scrollHeight;
attempt(describeServer);
