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
export class Card {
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
