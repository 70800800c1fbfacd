// Showing a reply.

import { byId, count, element, keepingEndInView } from "./page.js";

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

function pieceOf(token) {
  const surprise = (1 - Math.exp(token.logprob)).toFixed(3);
  return { text: token.text, surprise, intervened: token.intervened, detail: describeToken(token) };
}

function markOf({ at, rule, action, entry, label: privateLabel, part = "content" }, request) {
  // The entry of a kind's hit is the kind's name, such as "phone", which may be a blocked phrase as well.
  const kind = request.blocked_kinds?.includes(entry) && byId(`kind-${entry}`).dataset.name;
  const isPhrase = !kind || request.blocked_phrases?.some((phrase) => phrase.trim() === entry);
  const names = privateLabel ? ["private value"] : [isPhrase && (RULE_NAMES.get(rule) ?? rule), kind].filter(Boolean);
  const label = `${names.join(" or ")} · ${action}`;
  const detail = entry && isPhrase ? `${label}, for ${JSON.stringify(entry)}` : label;
  return { at, label, detail: `${detail}, in the ${part}` };
}

/** A hit in the input has no place in the reply's text, so it gets a line below it. */
function noteOf(hit, request) {
  const place = hit.message === undefined ? "the prompt" : `message ${hit.message + 1}`;
  return `In the input, ${place}: ${markOf(hit, request).label}`;
}

/** Fills a span with its text, and with the label of each mark in its place. The text begins at `start`. */
function write(span, { text, detail = "" }, marks, start = 0) {
  const characters = [...text]; // `at` counts code points, and a string's indices do not.
  let done = 0;
  span.replaceChildren();
  for (const mark of marks.toSorted((one, other) => one.at - other.at)) {
    const label = element("span", "hit");
    label.dataset.label = mark.label;
    span.append(characters.slice(done, mark.at - start).join(""), label);
    done = mark.at - start;
  }
  span.append(characters.slice(done).join(""));
  span.title = [...marks.map((mark) => mark.detail), detail].join("\n").trim();
  return span;
}

/** One reply: its tokens, its hits and how it ended. A card can be made again from its `record`. */
export class Card {
  text = "";
  #places = []; // each piece of the text, with its span and the code points that it covers
  #tail = element("span", "token"); // holds the labels that come after all the text, as a stop rule's does
  #selected = null;

  constructor({ title, prompt = "", seed, pieces = [], marks = [], beams = [], notes = [], summary = "Writing…" }) {
    this.record = { title, prompt, seed, pieces: [], marks: [], beams: [] };
    this.node = byId("run-template").content.firstElementChild.cloneNode(true);
    this.output = this.node.querySelector(".output");
    this.node.querySelector("h2").textContent = title;
    this.output.setAttribute("aria-label", title);
    this.output.append(element("span", "echo", prompt));
    this.output.addEventListener("click", (event) => this.#select(event.target.closest(".token")));
    this.output.addEventListener("keydown", (event) => this.#move(event));
    this.output.addEventListener("blur", () => this.#select(null));
    this.#extend(pieces, marks);
    this.#list(beams);
    this.#note(notes);
    this.say(summary);
  }

  /** The record without each token's probabilities, which take most of its room. */
  get shortRecord() {
    return { ...this.record, pieces: [{ text: this.text }] };
  }

  say(summary) {
    this.record.summary = this.node.querySelector(".summary").textContent = summary;
  }

  add({ tokens, delta, hits }, request) {
    // What the tokens leave over is a character that the last of them did not finish.
    const rest = delta.slice(tokens.map((token) => token.text).join("").length);
    const pieces = [...tokens.map(pieceOf), ...(rest ? [{ text: rest }] : [])];
    keepingEndInView(() => this.#extend(pieces, hits.map((hit) => markOf(hit, request))));
  }

  finish({ choices, blocklist, usage, seed }, request) {
    const [inputHits, hits] = [true, false].map((is) => blocklist.hits.filter((hit) => (hit.part === "input") === is));
    const marksOf = (index) => hits.filter((hit) => hit.choice === index).map((hit) => markOf(hit, request));
    const { refusal } = choices[0];
    const length = choices.length > 1 ? count(choices.length, "beam") : count(usage.completion_tokens, "token");
    const ending = ENDINGS[choices[0].finish_reason] ?? choices[0].finish_reason;
    const beams = choices.map(({ text, score }, index) => ({ text, score, marks: marksOf(index) }));
    keepingEndInView(() => {
      this.say([length, ending, count(marksOf(0).length + inputHits.length, "hit"), `seed\u00a0${seed}`].join(" · "));
      this.#note([...inputHits.map((hit) => noteOf(hit, request)), ...(refusal ? [`Refusal: ${refusal}`] : [])]);
      this.#list(beams.filter((beam) => beam.score !== undefined));
    });
  }

  #extend(pieces, newMarks) {
    const { marks } = this.record;
    const known = this.#places.length;
    const within = ({ start, end }) => ({ at }) => start <= at && at < end;
    let length = this.#places.at(-1)?.end ?? 0;
    marks.push(...newMarks);
    this.#tail.remove();
    for (const piece of pieces) {
      const span = element("span", piece.intervened ? "token intervened" : "token");
      span.style.setProperty("--surprise", piece.surprise ?? 0);
      this.#places.push({ piece, span, start: length, end: (length += [...piece.text].length) });
      this.record.pieces.push(piece);
      this.text += piece.text;
      this.output.append(span);
    }
    // A reported match may begin in text that is already on show.
    for (const place of this.#places.filter((each, index) => index >= known || newMarks.some(within(each)))) {
      write(place.span, place.piece, marks.filter(within(place)), place.start);
    }
    const last = marks.filter(({ at }) => at >= length);
    if (last.length) this.output.append(write(this.#tail, { text: "" }, last, length));
  }

  #note(notes) {
    this.record.notes = notes;
    this.node.querySelector(".notes").textContent = notes.join("\n");
  }

  #list(beams) {
    this.record.beams = beams;
    for (const beam of beams) {
      const score = element("span", "score", `${beam.score.toFixed(3)} `);
      this.node.querySelector(".beams").append(element("li", "", score, write(element("span", ""), beam, beam.marks)));
    }
  }

  #select(span) {
    this.#selected?.classList.remove("selected");
    this.#selected = span;
    span?.classList.add("selected");
    this.node.querySelector(".detail").textContent = span?.title ?? "";
  }

  #move(event) {
    const spans = [...this.output.querySelectorAll(".token")].filter((span) => span.textContent || span.children.length);
    const at = spans.indexOf(this.#selected);
    const next = spans[{ ArrowRight: at + 1, ArrowLeft: at - 1, Home: 0, End: spans.length - 1 }[event.key]];
    if (!next || event.altKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    this.#select(next);
    next.scrollIntoView({ block: "nearest" });
  }
}
